// The models of Blackwell's instructions, and the kernels' descriptors, beside CuTe's layouts.
#include <cuda_fp4.h>
#include <device_launch_parameters.h>
#include <gtest/gtest.h>

#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm120.hpp>
#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>
#include <map>
#include <random>
#include <vector>

#include "kernels/blackwell/operands.h"
#include "kernels/sm100/descriptors.h"
#include "models/tensor_memory.h"
#include "models/warp_mma.h"

#pragma GCC diagnostic ignored "-Wmissing-field-initializers"  // CuTe makes it an error.

namespace {

using namespace cute;
using namespace blockscale::models;
using blockscale::Format;
namespace sm100 = blockscale::sm100;

using E2m1 = cutlass::float_e2m1_t;
using SpreadE2m1 = cutlass::detail::float_e2m1_unpacksmem_t;
using E4m3 = cutlass::float_e4m3_t;
using E5m2 = cutlass::float_e5m2_t;
using Ue4m3 = cutlass::float_ue4m3_t;
using Ue8m0 = cutlass::float_ue8m0_t;

constexpr auto kKMajor = UMMA::Major::K;
constexpr auto kMnMajor = UMMA::Major::MN;
constexpr int kLaneBits = 1 << 21;  // From one lane of tensor memory to the next, in CuTe's layouts of bits.
static_assert(kLaneBits == TMEM::DP_b::value);

template <class Type>
double value_in(uint32_t bits) {
  return static_cast<float>(Type::bitcast(bits));
}

template <class Type>
void expect_the_same_numbers(Code code, uint32_t count) {
  for (uint32_t bits = 0; bits < count; ++bits) {
    const double want = value_in<Type>(bits);
    EXPECT_TRUE(value_of(code, bits) == want || (std::isnan(want) && std::isnan(value_of(code, bits)))) << bits;
  }
}

TEST(Models, ReadEveryNumberAsCutlassDoes) {
  expect_the_same_numbers<E2m1>(Code::kE2m1, 16);
  expect_the_same_numbers<E4m3>(Code::kE4m3, 256);
  expect_the_same_numbers<E5m2>(Code::kE5m2, 256);
  expect_the_same_numbers<Ue4m3>(Code::kUe4m3, 128);
  expect_the_same_numbers<Ue8m0>(Code::kUe8m0, 256);
  expect_the_same_numbers<cutlass::bfloat16_t>(Code::kBf16, 1 << 16);
  expect_the_same_numbers<cutlass::half_t>(Code::kF16, 1 << 16);
}

// Random finite codes and scales, by line and by k or block.
template <class Element, class Scale, int kBlock>
struct Operand {
  explicit Operand(uint32_t seed) {
    std::mt19937 random(seed);
    for (auto& line : codes) {
      for (uint32_t& code : line)
        code = sizeof_bits_v<Element> == 4 ? random() % 16 : random() % 120 + random() % 2 * 128;
    }
    for (auto& line : scales) {
      for (uint32_t& scale : line) scale = 30 + random() % 90;
    }
  }
  double at(int line, int k) const {
    return value_in<Element>(codes[line][k]) * value_in<Scale>(scales[line][k / kBlock]);
  }

  std::array<std::array<uint32_t, 256>, 128> codes{};
  std::array<std::array<uint32_t, 16>, 128> scales{};
};

// ---- mma.sync ----

// CuTe has every thread of a quad hold the same scales. So a choice of threads is checked by clearing the others'.
template <class Codes, class Scales, int kLines, int kK, class Data>
void expect_the_lines(const Data& data, const WarpMma& mma, Code code, int thread_choices) {
  constexpr int kBits = 256 / kK;
  std::map<std::pair<int, int>, uint32_t> registers;
  const int block = kK / mma.blocks;
  const int shift = kK == 32 && code == Code::kE2m1 ? 2 : 0;  // CuTe's fp4_shift_A.
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < size<1>(Codes{}); ++value) {
      const int place = Codes{}(lane, value);
      registers[{value * kBits / 32, lane}] |= data.codes[place % kLines][place / kLines]
                                               << (value * kBits % 32 + shift);
    }
    for (int j = 0; j < mma.blocks; ++j)
      registers[{-1, lane}] |= data.scales[Scales{}(lane, j * block) % kLines][j] << 8 * j;
  }
  for (int thread = 0; thread < thread_choices; ++thread) {
    const auto read = [&](int index, int lane) {
      return index >= 0 || lane % 4 * thread_choices / 4 == thread ? registers.at({index, lane}) : 0;
    };
    for (int line = 0; line < kLines; ++line) {
      const WarpOperand operand{code, 0, thread};
      const Line got = kLines == 16 ? warp_row(mma, operand, line, read) : warp_column(mma, operand, line, read);
      for (int k = 0; k < kK; ++k) ASSERT_EQ(got[k], data.at(line, k)) << "line " << line << ", k " << k;
    }
  }
}

template <template <class, class, class, class, int> class Mma, class A, class B, class Scale, int kBlock>
void expect_the_fragments(Code a, Code b) {
  using Traits = MMA_Traits<Mma<A, B, float, Scale, kBlock>>;
  constexpr int kK = size<2>(typename Traits::Shape_MNK{});
  const WarpMma mma{kK, std::is_same_v<Scale, Ue4m3> ? Code::kUe4m3 : Code::kUe8m0, kK / kBlock};
  expect_the_lines<typename Traits::ALayout, typename Traits::SFALayout, 16, kK>(Operand<A, Scale, kBlock>(1), mma, a,
                                                                                 2);
  expect_the_lines<typename Traits::BLayout, typename Traits::SFBLayout, 8, kK>(Operand<B, Scale, kBlock>(2), mma, b,
                                                                                4);
  for (int index = 0; index < 128; ++index) {
    const int place = typename Traits::CLayout{}(index % 32, index / 32);
    EXPECT_EQ(result_place(index % 32, index / 32), (Place{place % 16, place / 16}));
  }
}

TEST(WarpMma, ReadsCutesFragmentsAndScales) {
  using namespace SM120::BLOCKSCALED;
  expect_the_fragments<SM120_16x8x64_TN_VS, E2m1, E2m1, Ue4m3, 16>(Code::kE2m1, Code::kE2m1);
  expect_the_fragments<SM120_16x8x64_TN_VS, E2m1, E2m1, Ue8m0, 32>(Code::kE2m1, Code::kE2m1);
  expect_the_fragments<SM120_16x8x32_TN_VS, E5m2, E4m3, Ue8m0, 32>(Code::kE5m2, Code::kE4m3);
  expect_the_fragments<SM120_16x8x32_TN_VS, E2m1, E4m3, Ue8m0, 32>(Code::kE2m1, Code::kE4m3);
  expect_the_fragments<SM120_16x8x32_TN_VS, E4m3, E2m1, Ue8m0, 32>(Code::kE4m3, Code::kE2m1);
}

TEST(WarpMma, SpreadsTheCodesThatCuteExpects) {
  using Received = Copy_Traits<SM100_SU4_DU8x16_x4_LDSM_N>::DstLayout;
  for (int lane = 0; lane < 32; ++lane) {
    for (int byte = 0; byte < 16; ++byte) {
      const int element = Received{}(lane, 8 * byte) / 8;
      EXPECT_EQ(element / 16, byte / 4 * 8 + lane / 4);
      EXPECT_EQ(element % 16, 2 * spread_source_byte(lane) + byte % 4);
    }
  }
  EXPECT_EQ(spread_codes(0x4321), 0x04030201);
}

// CuTe shuffles the instruction's bytes, so that each of its registers has two of column g, and then two of g + 8.
TEST(WarpMma, TransposesTheBytesThatCuteExpects) {
  using Traits = Copy_Traits<SM100_U8x16_LDSM_T>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int at = 0; at < 16; ++at) {
      const Place source = transposed_source(lane, at / 8 * 2 + at % 4 / 2, at / 4 % 2 * 2 + at % 2);
      EXPECT_EQ(Traits::DstLayout{}(lane, 8 * at), Traits::SrcLayout{}(source.row, 8 * source.col));
    }
  }
}

// ---- tcgen05 ----

template <class Operation>
void expect_the_places(Place (*place_of)(int, int)) {
  using Traits = Copy_Traits<Operation>;
  for (int thread = 0; thread < 32; ++thread) {
    for (int index = 0; index < size<1>(typename Traits::DstLayout{}) / 32; ++index) {
      const int bit = typename Traits::ValID{}(typename Traits::DstLayout{}(thread, 32 * index));
      EXPECT_EQ(place_of(thread, index), (Place{bit / kLaneBits, bit % kLaneBits / 32}));
    }
  }
}

TEST(TensorMemory, LoadsAndStoresWhereCuteDoes) {
  expect_the_places<SM100_TMEM_LOAD_16dp256b4x>(place_in_16x256b);
  expect_the_places<SM100_TMEM_LOAD_32dp32b32x>(place_in_32x32b);
  static_assert(std::is_same_v<Copy_Traits<SM100_TMEM_STORE_16dp128b8x>::SrcLayout,
                               Copy_Traits<SM100_TMEM_LOAD_16dp128b8x>::DstLayout>);
  expect_the_places<SM100_TMEM_LOAD_16dp128b8x>(place_in_16x128b);
}

struct Memory {
  std::vector<uint8_t> bytes = std::vector<uint8_t>(1 << 16, 0xFF);
  std::vector<uint32_t> cells = std::vector<uint32_t>(kTensorLanes * kTensorColumns);

  uint8_t shared(uint32_t address) const { return bytes.at(address); }
  uint32_t& cell(int lane, int column) { return cells.at(lane * kTensorColumns + column); }
};

// CuTe's descriptor of 128 lines at `address`, and where it puts their bytes.
template <int kLineBytes>
struct CuteTile {
  using Atom =
      std::conditional_t<kLineBytes == 64, UMMA::Layout_K_SW64_Atom<uint8_t>, UMMA::Layout_K_SW128_Atom<uint8_t>>;

  static auto tensor(uint8_t* data) {
    return make_tensor(make_smem_ptr(data), tile_to_shape(Atom{}, Shape<_128, Int<kLineBytes>>{}));
  }
  static uint32_t offset(int line, int byte) {
    alignas(1024) static std::array<uint8_t, size_t{128} * kLineBytes> bytes;
    return &tensor(bytes.data())(line, byte) - bytes.data();
  }
  static uint64_t descriptor(uint32_t address) {
    testing::internal::CaptureStdout();  // On the host CuTe says that it has no address.
    UMMA::SmemDescriptor made =
        UMMA::make_umma_desc<kKMajor>(local_tile(tensor(nullptr), Shape<_128, _32>{}, make_coord(0, 0)));
    testing::internal::GetCapturedStdout();
    made.start_address_ = address / 16;
    return made;
  }
};

template <int kLineBytes>
void expect_the_tile() {
  constexpr uint32_t kAddress = 0x31400;
  const uint64_t descriptor = CuteTile<kLineBytes>::descriptor(kAddress);
  EXPECT_EQ(sm100::lines_descriptor(kAddress, kLineBytes), descriptor);
  EXPECT_TRUE(SharedDescriptor{descriptor}.is_valid());
  for (int at = 0; at < 128 * kLineBytes; ++at) {
    const int line = at / kLineBytes;
    const int byte = at % kLineBytes;
    const uint32_t offset = CuteTile<kLineBytes>::offset(line, byte);
    ASSERT_EQ(SharedDescriptor{descriptor + byte / 32 * 2}.address(line, byte % 32), kAddress + offset);
    ASSERT_EQ(blockscale::blackwell::swizzled<kLineBytes>(line, byte), offset);
  }
}

TEST(SharedDescriptor, IsCutesAndAddressesItsTiles) {
  expect_the_tile<64>();
  expect_the_tile<128>();
}

TEST(SharedDescriptor, IsCutesAndAddressesItsTilesDownColumns) {
  constexpr uint32_t kAddress = 0x31400;
  alignas(1024) static std::array<uint8_t, size_t{128} * 128> bytes;
  const auto tile = make_tensor(make_smem_ptr(bytes.data()),
                                tile_to_shape(UMMA::Layout_MN_SW128_Atom<uint8_t>{}, Shape<_128, _128>{}));
  testing::internal::CaptureStdout();
  UMMA::SmemDescriptor made = UMMA::make_umma_desc<kMnMajor>(local_tile(tile, Shape<_128, _32>{}, make_coord(0, 0)));
  testing::internal::GetCapturedStdout();
  made.start_address_ = kAddress / 16;
  EXPECT_EQ(sm100::columns_descriptor(kAddress), uint64_t{made});
  for (int at = 0; at < 128 * 128; ++at) {
    const int line = at % 128;
    const int k = at / 128;
    const uint32_t offset = &tile(line, k) - bytes.data();
    ASSERT_EQ(SharedDescriptor{sm100::moved(made, sm100::kColumnsStepBytes, k / 32)}.address(k % 32, line),
              kAddress + offset);
    ASSERT_EQ(blockscale::blackwell::swizzled<128>(k, line), offset);
  }
}

template <class A, class B, class Scale, int kN, int kCtas = 1, UMMA::Major kOfA = kKMajor, UMMA::Major kOfB = kKMajor>
void expect_the_instruction(Format a, Format b, TensorMma mma, std::pair<Code, Code> codes) {
  for (uint32_t byte = 0; byte < 4; byte += mma.k() / mma.block()) {
    auto made = UMMA::make_instr_desc_block_scaled<A, B, float, Scale, 128 * kCtas, kN, kOfA, kOfB>();
    made.a_sf_id_ = made.b_sf_id_ = byte;
    EXPECT_EQ(sm100::scaled_instruction(a, b, {kN, kCtas, kOfA == kMnMajor, kOfB == kMnMajor}, byte), made.desc_);
    made.b_sf_id_ = 0;
    mma.instruction = made.desc_;
    mma.ctas = kCtas;
    EXPECT_EQ(std::pair(mma.is_mn_major(false), mma.is_mn_major(true)), std::pair(kOfA == kMnMajor, kOfB == kMnMajor));
    mma.a = mma.b = CuteTile<128>::descriptor(1024);
    EXPECT_STREQ(mma.fault(), nullptr);
    EXPECT_EQ(std::tuple(mma.n(), mma.scale_byte(false), mma.scale_byte(true)), std::tuple(kN, byte, 0));
    EXPECT_EQ(std::pair(mma.code(false), mma.code(true)), codes);
  }
}

TEST(InstructionDescriptor, IsCutes) {
  using enum Format;
  using enum Code;
  expect_the_instruction<E2m1, E2m1, Ue4m3, 128>(kNvfp4, kNvfp4, {MmaKind::kMxf4Nvf4}, {kE2m1, kE2m1});
  expect_the_instruction<E2m1, E2m1, Ue8m0, 48>(kMxfp4, kMxfp4, {MmaKind::kMxf4}, {kE2m1, kE2m1});
  expect_the_instruction<E5m2, E4m3, Ue8m0, 16>(kMxfp8E5m2, kMxfp8E4m3, {MmaKind::kMxf8f6f4}, {kE5m2, kE4m3});
  expect_the_instruction<SpreadE2m1, E4m3, Ue8m0, 112>(kMxfp4, kMxfp8E4m3, {MmaKind::kMxf8f6f4}, {kE2m1, kE4m3});
  expect_the_instruction<E4m3, SpreadE2m1, Ue8m0, 128>(kMxfp8E4m3, kMxfp4, {MmaKind::kMxf8f6f4}, {kE4m3, kE2m1});
  expect_the_instruction<E2m1, E2m1, Ue4m3, 256, 2>(kNvfp4, kNvfp4, {MmaKind::kMxf4Nvf4}, {kE2m1, kE2m1});
  expect_the_instruction<E5m2, E4m3, Ue8m0, 96, 2, kKMajor, kMnMajor>(kMxfp8E5m2, kMxfp8E4m3, {MmaKind::kMxf8f6f4},
                                                                      {kE5m2, kE4m3});
  expect_the_instruction<E4m3, E4m3, Ue8m0, 48, 1, kMnMajor>(kMxfp8E4m3, kMxfp8E4m3, {MmaKind::kMxf8f6f4},
                                                             {kE4m3, kE4m3});
  EXPECT_EQ(sm100::plain_instruction(blockscale::DType::kBf16, {192, 2}),
            (UMMA::make_instr_desc<bfloat16_t, bfloat16_t, float, 256, 192, kKMajor, kKMajor>().desc_));
  EXPECT_EQ(sm100::plain_instruction(blockscale::DType::kBf16, {80}),
            (UMMA::make_instr_desc<bfloat16_t, bfloat16_t, float, 128, 80, kKMajor, kKMajor>().desc_));
  EXPECT_EQ(sm100::plain_instruction(blockscale::DType::kF16, {16}),
            (UMMA::make_instr_desc<half_t, half_t, float, 128, 16, kKMajor, kKMajor>().desc_));
}

// The scales start in CUTLASS's tiled layout, and the model copies them. They must land where CuTe has them, and the
// model's MMA must find them there.
template <class Scale, int kBlock>
void expect_the_scales(Format format, MmaKind kind) {
  constexpr int kScalesAddress = 1 << 15;
  constexpr int kTiles = 128 / kBlock / 4;
  const Operand<E2m1, Scale, kBlock> data(3);
  const auto tiled =
      cutlass::detail::Sm1xxBlockScaledConfig<kBlock>::tile_atom_to_shape_SFA(make_shape(128, 128, 128, 1));
  Memory memory;
  for (int at = 0; at < 128 * 64; ++at) {
    const int line = at / 64;
    const int k = at % 64 * 2;
    memory.bytes[CuteTile<64>::offset(line, k / 2)] = data.codes[line][k] | data.codes[line][k + 1] << 4;
    memory.bytes[kScalesAddress + tiled(line, k, 0)] = data.scales[line][k / kBlock];
  }
  for (int at = 0; at < kTiles * kTensorLanes; ++at) {
    const int tile = at / kTensorLanes;
    copy_to_lane(memory, 4 * tile, {sm100::scales_descriptor(kScalesAddress + 512 * tile)}, at % kTensorLanes);
  }
  using Fragment = UMMA::tmem_sf_frg<Scale, kBlock, 1, true, UMMA::TmemAllocMode::ScaleFactorDuplicated4by1>;
  const auto held = Fragment::make(Shape<Shape<_128, Shape<Int<kBlock>, _4>>, _1, Int<kTiles>>{}).layout();
  for (int at = 0; at < 4 * 128 * 128; ++at) {
    const int quarter = at / 128 / 128;
    const int line = at / 128 % 128;
    const int k = at % 128;
    const int byte = held(make_coord(line + 128 * quarter, k % (4 * kBlock)), 0, k / (4 * kBlock));
    ASSERT_EQ(memory.cell(byte / (kLaneBits / 8), byte % (kLaneBits / 8) / 4) >> byte % 4 * 8 & 0xFF,
              data.scales[line][k / kBlock]);
    if (k % 64 != 0) continue;
    const uint32_t column = k / kBlock / 4 * 4;
    const uint64_t lines = CuteTile<64>::descriptor(k / 2);
    const TensorMma mma{kind,   0,     lines, lines, sm100::scaled_instruction(format, format, {128}, k / kBlock % 4),
                        column, column};
    const Line got = mma.line(memory, memory, quarter % 2 == 1, line, quarter);
    for (int i = 0; i < 64; ++i) ASSERT_EQ(got[i], data.at(line, k + i));
  }
}

// Each CTA has its own 128 rows of A and of the result, in the same lanes, and its half of B. Both have all of B's
// scales.
TEST(TensorMma, SharesAPairsOperandsAsCuteDoes) {
  using Traits = MMA_Traits<SM100_MMA_MXF4_2x1SM_SS<E2m1, E2m1, float, Ue4m3, 256, 256, 16, kKMajor, kKMajor>>;
  const TensorMma mma{.instruction = sm100::scaled_instruction(Format::kNvfp4, Format::kNvfp4, {256, 2}, 0), .ctas = 2};
  const auto sums = Traits::FrgTypeC::make(Shape<Shape<_128, _256>, _1, _1>{}).layout();
  const auto weights =
      MMA_Traits<SM100_MMA_F16BF16_2x1SM_TS<half_t, half_t, float, 256, 192, kKMajor, kKMajor>>::FrgTypeA::make(
          Shape<Shape<_128, _16>, _1, _1>{})
          .layout();
  const auto scales = Traits::FrgTypeSFB::make(Shape<Shape<_256, Shape<_16, _4>>, _1, _2>{}).layout();
  for (int line = 0; line < 256; ++line) {
    const int rank = mma.holder_of(line);
    const int row = line % 128;
    EXPECT_EQ(Traits::BLayout{}(rank, make_coord(row, 0)), line);
    EXPECT_EQ(Traits::ALayout{}(rank, make_coord(row, 0)), line);
    EXPECT_EQ(Traits::CLayout{}(rank, make_coord(row, 7)), line + 256 * 7);
    EXPECT_EQ(32 * sums(make_coord(row, line), 0, 0), row * kLaneBits + 32 * line);
    EXPECT_EQ(16 * weights(make_coord(row, line % 16), 0, 0), row * kLaneBits + 16 * (line % 16));
    for (const int tile : {0, 1})
      EXPECT_EQ(8 * scales(make_coord(line, 0), 0, tile), line % 32 * kLaneBits + 32 * (8 * tile + line / 32));
  }
}

// The interpreter's conversion is checked against the formats' own by the quantizers' tests.
TEST(Models, EncodeE2m1AsCudaDoes) {
  for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
    for (const uint32_t low : {0U, 1U, 0xFFFFU}) {
      const auto value = std::bit_cast<float>(bits << 16 | low);
      ASSERT_EQ(blockscale::encode(value, blockscale::e2m1()),
                __nv_cvt_float_to_fp4(value, __NV_E2M1, cudaRoundNearest) & 0xF)
          << value;
    }
  }
}

TEST(TensorMma, FindsTheScalesWhereCuteHasThem) {
  expect_the_scales<Ue4m3, 16>(Format::kNvfp4, MmaKind::kMxf4Nvf4);
  expect_the_scales<Ue8m0, 32>(Format::kMxfp4, MmaKind::kMxf4);
}

}  // namespace
