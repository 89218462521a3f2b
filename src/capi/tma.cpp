// The TMA planner.
#include "blockscale/tma.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "arch/tma/encode.h"
#include "arch/tma/plan.h"
#include "base/checked.h"
#include "capi/boundary.h"

struct blockscale_tma {
  blockscale::tma::Plan plan;
};

namespace blockscale::capi {
namespace {

static_assert(tma::Operand{BLOCKSCALE_TMA_C} == tma::Operand::kC);
static_assert(tma::Transfer{BLOCKSCALE_TMA_SCATTER4} == tma::Transfer::kScatter4);
static_assert(tma::Swizzle{BLOCKSCALE_TMA_SWIZZLE_128B} == tma::Swizzle::k128B);
static_assert(tma::Type{BLOCKSCALE_I64} == tma::Type::kI64 && tma::Type{BLOCKSCALE_TMA_UE8M0} == tma::Type::kUe8m0);
static_assert(tma::Axis{BLOCKSCALE_TMA_SCALE_TILE} == tma::Axis::kScaleTile);
static_assert(BLOCKSCALE_TMA_MAX_RANK == tma::kMaxRank && BLOCKSCALE_TMA_MAP_BYTES == sizeof(tma::TensorMap));

std::vector<tma::Mode> modes_of(std::span<const blockscale_tma_mode> list) {
  std::vector<tma::Mode> modes;
  for (const blockscale_tma_mode& mode : list) {
    if (mode.extent == 0) break;
    modes.push_back({mode.extent, mode.stride});
  }
  return modes;
}

tma::Request request_of(const blockscale_tma_desc& desc) {
  check_reserved(desc.reserved, "desc");
  return {.sm = desc.arch,
          .operand = tma::Operand{desc.operand},
          .tensor = {.type = tma::Type{desc.type},
                     .rows = desc.rows,
                     .cols = desc.cols,
                     .batches = desc.batches,
                     .column_major = desc.column_major != 0,
                     .stride_bytes = desc.stride_bytes,
                     .batch_stride_bytes = desc.batch_stride_bytes},
          .tile = {desc.tile_m, desc.tile_n, desc.tile_k},
          .cluster = {desc.cluster_m, desc.cluster_n},
          .ctas_per_mma = desc.ctas_per_mma == 0 ? 1 : desc.ctas_per_mma,
          .transfer = tma::Transfer{desc.transfer},
          .layout = {modes_of(desc.row_modes), modes_of(desc.col_modes)},
          .swizzle = tma::Swizzle{desc.swizzle},
          .internal_type = tma::Type{desc.internal_type},
          .l2_promotion_bytes = desc.l2_promotion_bytes,
          .fill_nan = desc.fill_nan != 0};
}

// A struct from an older header gets the fields that it has. One from a newer header gets zeros in the rest.
template <class T>
void write_sized(T* theirs, T ours, std::string_view name) {
  constexpr size_t kLargestSize = 4096;  // Anything larger is an uninitialised field.
  const size_t size = required(theirs, name).size;
  if (size == 0 || size % sizeof size != 0 || size > kLargestSize) {
    fail(Status::kInvalidArgument, "{}.size is {}; set it to the struct's sizeof", name, size);
  }
  ours.size = size;
  std::memset(theirs, 0, size);
  std::memcpy(theirs, &ours, std::min(size, sizeof ours));
}

// The limits of shared memory keep every count of a plan small.
int32_t narrow(int64_t count) { return static_cast<int32_t>(count); }

blockscale_tma_info info_of(const tma::Plan& plan) {
  blockscale_tma_info info{.data_type = driver_code(plan.request.internal_type),
                           .swizzle_bytes = narrow(width_bytes(plan.request.swizzle)),
                           .transfer = static_cast<blockscale_tma_transfer>(plan.request.transfer),
                           .address_alignment = narrow(plan.address_alignment),
                           .smem_alignment = narrow(plan.smem_alignment),
                           .smem_bytes = narrow(plan.smem_bytes),
                           .copies = narrow(std::ssize(plan.copies)),
                           .copy_bytes = narrow(plan.copy_bytes),
                           .ctas = narrow(std::ssize(plan.ctas)),
                           .slices = plan.slices,
                           .release_count = plan.release_count,
                           .portable_cluster = plan.portable_cluster};
  for (const tma::Dimension& dimension : plan.dimensions) {
    const int d = info.rank++;
    info.extents[d] = dimension.extent;
    info.strides_bytes[d] = dimension.stride_bytes;
    info.box[d] = dimension.box;
    info.axes[d] = static_cast<blockscale_tma_axis>(dimension.axis);
    info.multipliers[d] = narrow(dimension.multiplier);
    info.divisors[d] = narrow(dimension.divisor);
  }
  return info;
}

blockscale_tma_cta cta_of(const tma::Plan& plan, int32_t rank) {
  check_range(rank, 0, std::ssize(plan.ctas) - 1, "the CTA's rank");
  const tma::Cta& cta = plan.ctas[rank];
  return {.m = cta.m,
          .n = cta.n,
          .first_row = narrow(cta.first_row),
          .slice = cta.slice,
          .barrier_rank = cta.barrier_rank,
          .expected_bytes = narrow(cta.expected_bytes),
          .multicast_mask = cta.multicast_mask,
          .release_mask = cta.release_mask};
}

}  // namespace
}  // namespace blockscale::capi

using namespace blockscale;
using namespace blockscale::capi;

blockscale_status blockscale_tma_plan(const blockscale_tma_desc* desc, blockscale_tma** plan) {
  return guard([&] {
    required(plan, "plan") = nullptr;
    *plan = new blockscale_tma{tma::make_plan(request_of(read_sized(desc, "desc")))};
  });
}

void blockscale_tma_destroy(blockscale_tma* plan) { delete plan; }

blockscale_status blockscale_tma_get_info(const blockscale_tma* plan, blockscale_tma_info* info) {
  return guard([&] { write_sized(info, info_of(required(plan, "plan").plan), "info"); });
}

blockscale_status blockscale_tma_get_cta(const blockscale_tma* plan, int32_t rank, blockscale_tma_cta* cta) {
  return guard([&] { write_sized(cta, cta_of(required(plan, "plan").plan, rank), "cta"); });
}

blockscale_status blockscale_tma_get_copy(const blockscale_tma* plan, int32_t rank, int32_t index, int64_t tile_row,
                                          int64_t tile_col, int64_t batch, blockscale_tma_copy* copy) {
  return guard([&] {
    const tma::Copy found = required(plan, "plan").plan.copy(rank, index, tile_row, tile_col, batch);
    blockscale_tma_copy result{.smem_offset = narrow(found.smem_offset)};
    std::ranges::copy(found.coordinates, result.coordinates);
    write_sized(copy, result, "copy");
  });
}

blockscale_status blockscale_tma_encode(const blockscale_tma* plan, blockscale_device device, const void* address,
                                        void* map) {
  return guard([&] {
    char& bytes = required(static_cast<char*>(map), "map");
    const tma::TensorMap encoded = tma::encode(required(plan, "plan").plan, device_of(device), address);
    std::memcpy(&bytes, &encoded, sizeof encoded);
  });
}
