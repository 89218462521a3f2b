// The planner beside CuTe's, which runs on the host. Its call to the driver's encoder ends here, and is compared too.
#include <cuda.h>
#include <device_launch_parameters.h>
#include <gtest/gtest.h>

// CUTLASS's pipelines name these, in functions that are never called here.
void __syncthreads();  // NOLINT
void __syncwarp();     // NOLINT

#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>
#include <cutlass/pipeline/pipeline.hpp>
#include <map>
#include <vector>

#include "blockscale/tma.hpp"
#include "formats/format.h"

#pragma GCC diagnostic ignored "-Wmissing-field-initializers"  // CuTe makes it an error.

namespace {

struct MapFields {
  int data_type = 0;
  int swizzle_bytes = 0;
  std::vector<uint64_t> extents;
  std::vector<uint64_t> strides_bytes;  // Without the innermost.
  std::vector<uint32_t> box;
};

MapFields cute_map;

}  // namespace

// NOLINTNEXTLINE(readability-*): the driver's name.
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType type, cuuint32_t rank, void*,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  cute_map = {type,
              swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16 << swizzle,
              {extents, extents + rank},
              {strides, strides + rank - 1},
              {box, box + rank}};
  return CUDA_SUCCESS;
}

namespace {

using namespace cute;
using blockscale::TmaPlan;

constexpr int kRows = 1536;
constexpr int kK = 1024;
constexpr int kBatches = 3;
// The tile that is compared.
constexpr int kTileRow = 3;
constexpr int kTileCol = 2;
constexpr int kBatch = 1;

MapFields fields_of(const TmaPlan& plan) {
  const blockscale_tma_info info = plan.info();
  return {info.data_type,
          info.swizzle_bytes,
          {info.extents, info.extents + info.rank},
          {info.strides_bytes + 1, info.strides_bytes + info.rank},
          {info.box, info.box + info.rank}};
}

// From a byte of the stage, before the swizzle, to the byte of the tensor that one CTA sends there.
using Sources = std::map<int64_t, int64_t>;

void add_box(Sources& sources, const MapFields& map, int64_t element_bytes, int64_t smem_offset, const int32_t* at) {
  int64_t lines = 1;
  for (size_t d = 1; d < map.box.size(); ++d) lines *= map.box[d];
  for (int64_t line = 0; line < lines; ++line) {
    int64_t start = at[0] * element_bytes;
    int64_t rest = line;
    for (size_t d = 1; d < map.box.size(); ++d) {
      start += (at[d] + rest % map.box[d]) * map.strides_bytes[d - 1];
      rest /= map.box[d];
    }
    for (int64_t byte = 0; byte < map.box[0] * element_bytes; ++byte) sources[smem_offset++] = start + byte;
  }
}

template <class Element, class Internal, bool kIsA, class Global, class Smem, class Tile, class Mma>
void compare(blockscale_tma_desc desc, Global global, Smem smem, Tile tile, Mma mma) {
  const TmaPlan plan(desc);
  constexpr int kShared = kIsA ? 2 : 1;  // The mode of (V, M, N, K) that the operand is shared along.
  const auto cluster =
      tiled_divide(make_layout(make_shape(desc.cluster_m, desc.cluster_n, _1{})), make_tile(typename Mma::AtomThrID{}));
  using Load =
      std::conditional_t<size(typename Mma::AtomThrID{}) == 2, SM100_TMA_2SM_LOAD_MULTICAST, SM90_TMA_LOAD_MULTICAST>;
  const auto tensor = make_tensor(make_gmem_ptr<Element>(nullptr), global);
  const auto atom = [&] {
    if constexpr (kIsA) {
      return make_tma_atom_A_sm100<Internal>(Load{}, tensor, smem, tile, mma, cluster);
    } else {
      return make_tma_atom_B_sm100<Internal>(Load{}, tensor, smem, tile, mma, cluster);
    }
  }();
  const MapFields ours = fields_of(plan);
  EXPECT_EQ(ours.data_type, cute_map.data_type);
  EXPECT_EQ(ours.swizzle_bytes, cute_map.swizzle_bytes);
  EXPECT_EQ(ours.box, cute_map.box);
  EXPECT_EQ(ours.extents, cute_map.extents);
  EXPECT_EQ(ours.strides_bytes, cute_map.strides_bytes);

  const auto coordinates = atom.get_tma_tensor(shape(global));
  const auto share = local_tile(coordinates, select<kIsA ? 0 : 1, 2>(tile), make_coord(kTileRow, kTileCol, kBatch));
  const auto offsets = make_tensor(counting_iterator<int>(0), get_nonswizzle_portion(smem));
  for (int rank = 0; rank < size(cluster); ++rank) {
    SCOPED_TRACE(rank);
    const auto place = cluster.get_flat_coord(rank);
    const auto half = [&] {
      if constexpr (kIsA) {
        return mma.get_slice(get<0>(place)).partition_A(share);
      } else {
        return mma.get_slice(get<0>(place)).partition_B(share);
      }
    }();
    const auto [from, to] = tma_partition(atom, get<kShared>(place), make_layout(size<kShared>(cluster)),
                                          group_modes<0, 3>(offsets), group_modes<0, 3>(half));
    Sources theirs;
    for (int copy = 0; copy < size<0, 1>(from); ++copy) {
      const auto start = make_coord(make_coord(0, copy));
      std::vector<int32_t> at;
      for_each(from(start), [&](int coordinate) { at.push_back(coordinate); });
      add_box(theirs, cute_map, sizeof(Internal), to(start) * sizeof_bits_v<Element> / 8, at.data());
    }
    Sources found;
    for (const blockscale_tma_copy& copy : plan.copies(rank, kTileRow, kTileCol, kBatch)) {
      add_box(found, ours, sizeof(Internal), copy.smem_offset, copy.coordinates);
    }
    EXPECT_FALSE(theirs.empty());
    EXPECT_TRUE(found == theirs);
    EXPECT_EQ(plan.cta(rank).multicast_mask, create_tma_multicast_mask<kShared>(cluster, place));
    EXPECT_EQ(plan.cta(rank).slice, get<kShared>(place));
  }
}

// Only the shapes of an MMA matter here, and how it splits them between a pair.
template <int kM, int kN, int kPair>
auto mma_of() {
  using Byte = cutlass::float_e4m3_t;
  using Scale = cutlass::float_ue8m0_t;
  using enum UMMA::Major;
  if constexpr (kPair == 2) {
    return make_tiled_mma(SM100_MMA_MXF8F6F4_2x1SM_SS<Byte, Byte, float, Scale, kM, kN, K, K>{});
  } else {
    return make_tiled_mma(SM100_MMA_MXF8F6F4_SS<Byte, Byte, float, Scale, kM, kN, K, K>{});
  }
}

template <class Tile>
blockscale_tma_desc desc_of(blockscale_tma_operand operand, blockscale_tma_type type, Tile tile, int pair, int m,
                            int n) {
  return {.arch = 100,
          .operand = operand,
          .rows = kRows,
          .cols = kK,
          .type = type,
          .tile_m = get<0>(tile),
          .tile_n = get<1>(tile),
          .tile_k = get<2>(tile),
          .cluster_m = m,
          .cluster_n = n,
          .ctas_per_mma = pair,
          .batches = kBatches};
}

template <class Visit>
void for_each_cluster(int pair, Visit visit) {
  for (int m = pair; m <= 4; m *= 2) {
    for (int n = 1; n <= 4; n *= 2) {
      SCOPED_TRACE(testing::Message() << "a cluster of " << m << " x " << n);
      visit(m, n);
    }
  }
}

// Our plan is the usual one: it is told neither the layout nor the swizzle.
template <bool kIsA, class Element, class Internal, class Atom, int kM, int kN, int kTileK, int kPair,
          bool kColumnMajor = false>
void compare_operand(blockscale_tma_type type) {
  const auto mma = mma_of<kM, kN, kPair>();
  const Shape<Int<kM>, Int<kN>, Int<kTileK>> tile;
  const auto held =
      conditional_return<kIsA>(partition_shape_A(mma, select<0, 2>(tile)), partition_shape_B(mma, select<1, 2>(tile)));
  const auto smem =
      UMMA::tile_to_mma_shape(Atom{}, held, std::conditional_t<kColumnMajor, Step<_2, _1>, Step<_1, _2>>{});
  const auto strides =
      conditional_return<kColumnMajor>(make_stride(_1{}, kRows, kRows * kK), make_stride(kK, _1{}, kRows * kK));
  for_each_cluster(kPair, [&](int m, int n) {
    blockscale_tma_desc desc = desc_of(kIsA ? BLOCKSCALE_TMA_A : BLOCKSCALE_TMA_B, type, tile, kPair, m, n);
    desc.column_major = kColumnMajor;
    compare<Element, Internal, kIsA>(desc, make_layout(make_shape(kRows, kK, kBatches), strides), smem, tile, mma);
  });
}

using cutlass::bfloat16_t;
using cutlass::float_e4m3_t;

TEST(TmaAgainstCute, A) {
  compare_operand<true, float_e4m3_t, uint8_t, UMMA::Layout_K_SW128_Atom<float_e4m3_t>, 256, 128, 256, 2>(
      BLOCKSCALE_TMA_E4M3);
  compare_operand<true, float_e4m3_t, uint8_t, UMMA::Layout_K_SW32_Atom<float_e4m3_t>, 128, 128, 96, 1>(
      BLOCKSCALE_TMA_E4M3);
  compare_operand<true, bfloat16_t, bfloat16_t, UMMA::Layout_MN_SW128_Atom<bfloat16_t>, 128, 128, 64, 1, true>(
      BLOCKSCALE_TMA_BF16);
}

TEST(TmaAgainstCute, B) {
  using Fp4 = cutlass::float_e2m1_t;
  compare_operand<false, bfloat16_t, bfloat16_t, UMMA::Layout_K_SW128_Atom<bfloat16_t>, 256, 192, 128, 2>(
      BLOCKSCALE_TMA_BF16);
  compare_operand<false, Fp4, uint8_t, UMMA::Layout_K_SW64_Atom<Fp4>, 128, 128, 128, 1>(BLOCKSCALE_TMA_E2M1);
}

TEST(TmaAgainstCute, ScalesOfAPair) {
  using Scale = cutlass::float_ue8m0_t;
  using Config = cutlass::detail::Sm1xxBlockScaledConfig<32>;
  const auto pair = mma_of<256, 256, 2>();
  const Shape<_256, _256, _256> tile;
  const auto global = Config::tile_atom_to_shape_SFA(make_shape(kRows, kRows, kK, kBatches));
  for_each_cluster(2, [&](int m, int n) {
    compare<Scale, uint16_t, true>(desc_of(BLOCKSCALE_TMA_SFA, BLOCKSCALE_TMA_UE8M0, tile, 2, m, n), global,
                                   Config::deduce_smem_layoutSFA(pair, tile), tile, pair);
    // CUTLASS plans SFB as if each CTA had an MMA of its own.
    compare<Scale, uint16_t, false>(desc_of(BLOCKSCALE_TMA_SFB, BLOCKSCALE_TMA_UE8M0, tile, 2, m, n), global,
                                    Config::deduce_smem_layoutSFB(pair, tile), Shape<_128, _256, _256>{},
                                    mma_of<128, 256, 1>());
  });
}

TEST(TmaAgainstCute, ReleaseMasks) {
  for (const int pair : {1, 2}) {
    for_each_cluster(pair, [&](int m, int n) {
      const TmaPlan plan(desc_of(BLOCKSCALE_TMA_A, BLOCKSCALE_TMA_E4M3, make_shape(256, 128, 128), pair, m, n));
      for (int rank = 0; rank < m * n; ++rank) {
        EXPECT_EQ(plan.cta(rank).release_mask,
                  cutlass::detail::calculate_multicast_mask<cutlass::McastDirection::kRowCol>(
                      make_shape(m, n, 1), make_shape(pair, 1, 1), dim3(rank % m, rank / m, 0)));
      }
    });
  }
}

template <int kBlock>
void compare_tiled_scales(int rows, int k) {
  const auto layout =
      cutlass::detail::Sm1xxBlockScaledConfig<kBlock>::tile_atom_to_shape_SFA(make_shape(rows, 1, k, 1));
  EXPECT_EQ(blockscale::scale_bytes(blockscale::ScaleLayout::kTiled128x4, rows, k / kBlock), cosize(layout));
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < k; col += kBlock) {
      ASSERT_EQ(blockscale::tiled_scale_offset(row, col / kBlock, k / kBlock), layout(row, col, 0));
    }
  }
}

TEST(TmaAgainstCute, TiledScales) {
  compare_tiled_scales<16>(300, 2896);
  compare_tiled_scales<32>(129, 2880);
}

}  // namespace
