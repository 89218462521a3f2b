// Each rule of the planner, broken by one change to a good request.
#include "arch/tma/encode.h"
#include "support/kernel_cases.h"

namespace blockscale::test {
namespace {

using enum tma::Operand;
using enum tma::Type;
using enum tma::Transfer;
using tma::Swizzle;

class TmaRules : public testing::Test {
 protected:
  // Tries the request as it now stands, and starts afresh.
  testing::AssertionResult breaks(std::string_view rule, std::string_view phrase) {
    const tma::Request tried = std::exchange(request, good());
    return is_refused([&] { tma::make_plan(tried); }, {fmt::format("(TMA rule: {})", rule), phrase});
  }

  static tma::Request good() { return {100, kA, {kE4m3, 1024, 1024}, {128, 128, 128}}; }

  void ask_for_scales() {
    request.operand = kSfa;
    request.tensor.type = kUe8m0;
  }

  void lay_out(tma::Layout layout, Swizzle swizzle) {
    request.layout = std::move(layout);
    request.swizzle = swizzle;
  }

  tma::Request request = good();
};

TEST_F(TmaRules, KnownValues) {
  request.sm = 75;
  EXPECT_TRUE(breaks("known values", "no architecture 75"));
  request.operand = {};
  EXPECT_TRUE(breaks("known values", "none of a, b, sfa, sfb, c"));
  request.transfer = tma::Transfer{7};
  EXPECT_TRUE(breaks("known values", "the transfer is 7"));
  request.swizzle = Swizzle{128};
  EXPECT_TRUE(breaks("known values", "the swizzle is 128"));
  request.tensor.type = kUnset;
  EXPECT_TRUE(breaks("known values", "the type is 0"));
  request.internal_type = tma::Type{-1};
  EXPECT_TRUE(breaks("known values", "the internal type is -1"));
}

TEST_F(TmaRules, Architecture) {
  request.sm = 89;
  EXPECT_TRUE(breaks("architecture", "no TMA"));
  for (const int sm : {120, 121}) {
    request = {sm, kA, request.tensor, request.tile, {2, 1}};
    EXPECT_TRUE(breaks("architecture", "no multicast"));
    request = {sm, kA, request.tensor, request.tile, {2, 1}, 1, kLoad};
    EXPECT_TRUE(breaks("architecture", "a cluster of 1 x 1"));
    request = {sm, kC, request.tensor, request.tile, {}, 1, kScatter4};
    EXPECT_TRUE(breaks("architecture", "no scatter4"));
  }
  for (const int sm : {90, 120}) {
    request = {sm, kA, request.tensor, request.tile, {}, 2};
    EXPECT_TRUE(breaks("architecture", "no 2-CTA MMA"));
  }
  request = {90, kA, request.tensor, request.tile, {}, 1, kGather4};
  EXPECT_TRUE(breaks("architecture", "no gather4"));
  request = {90, kA, {kE2m1Padded, 128, 128}, request.tile};
  EXPECT_TRUE(breaks("architecture", "no 4-bit TMA types"));
}

TEST_F(TmaRules, Types) {
  request.operand = kSfb;
  EXPECT_TRUE(breaks("scale type", "sfb is of type e4m3"));
  request.internal_type = kE2m1;
  EXPECT_TRUE(breaks("internal type", "is for FP4"));
  request.internal_type = kTf32;
  EXPECT_TRUE(breaks("internal type", "rounds"));
  request.tensor.type = kE2m1Padded;
  request.internal_type = kU8;
  EXPECT_TRUE(breaks("internal type", "would not be padded"));
  request.fill_nan = true;
  EXPECT_TRUE(breaks("NaN fill", "e4m3"));
  request.l2_promotion_bytes = 32;
  EXPECT_TRUE(breaks("L2 promotion", "32 bytes"));
  request.tensor.cols = 1022;
  request.internal_type = kU32;
  EXPECT_TRUE(breaks("whole elements", "1022"));
  request.tensor = {kE2m1, 128, 127};
  request.internal_type = kE2m1;
  EXPECT_TRUE(breaks("whole elements", "127"));
}

TEST_F(TmaRules, PaddedFp4) {
  request = {100, kC, {kE2m1Padded, 128, 128}, request.tile};
  EXPECT_TRUE(breaks("padded FP4", "not stored"));
  request.tensor = {kE2m1Padded, 128, 192};
  EXPECT_TRUE(breaks("padded FP4", "extent is 192"));
  request = {100, kA, {kE2m1Padded, 128, 128}, {128, 128, 64}};
  EXPECT_TRUE(breaks("padded FP4", "multiple of 128"));
  request.tensor.type = kE2m1Padded;
  lay_out({{{128, 64}}, {{64, 1}, {2, 8192}}}, Swizzle::kNone);
  EXPECT_TRUE(breaks("padded FP4", "exactly 128"));
  request.tensor.type = kE2m1Padded;
  request.swizzle = Swizzle::k64B;
  EXPECT_TRUE(breaks("padded FP4", "swizzle or none"));
  request.tensor = {kE2m1Padded, 128, 128, 0, false, 80};
  EXPECT_TRUE(breaks("stride alignment", "multiple of 32"));
}

TEST_F(TmaRules, GlobalTensor) {
  request.tensor.rows = 0;
  EXPECT_TRUE(breaks("extent", "row extent is 0"));
  request.tensor.cols = (int64_t{1} << 32) + 16;
  EXPECT_TRUE(breaks("extent", "column extent is 4294967312"));
  request.tensor.batches = -1;
  EXPECT_TRUE(breaks("extent", "batch extent is -1"));
  request.tensor.cols = 1000;
  EXPECT_TRUE(breaks("stride alignment", "1000 bytes"));
  request.tensor.stride_bytes = int64_t{1} << 40;
  EXPECT_TRUE(breaks("stride range", "below 2^40"));
  request.tensor.stride_bytes = -1024;
  EXPECT_TRUE(breaks("stride range", "-1024"));
  request.tensor.stride_bytes = 1008;
  EXPECT_TRUE(breaks("stride overlap", "1008 bytes"));
  request.tensor = {kE4m3, 1024, 1024, 2, false, 0, 4096};
  EXPECT_TRUE(breaks("stride overlap", "batch stride"));
  request.tensor = {kF64, 1, INT64_MAX};
  EXPECT_REFUSED(tma::make_plan(request), "64 bits");
}

TEST_F(TmaRules, Clusters) {
  request.transfer = kMulticast;
  EXPECT_TRUE(breaks("multicast", "needs a cluster shape"));
  request = {100, kC, request.tensor, request.tile, {2, 2}, 1, kMulticast};
  EXPECT_TRUE(breaks("multicast", "tile of C"));
  request.cluster = {8, 4};
  EXPECT_TRUE(breaks("cluster size", "8 x 4"));
  request.cluster = {2, 0};
  EXPECT_TRUE(breaks("cluster size", "2 x 0"));
  request.ctas_per_mma = 3;
  EXPECT_TRUE(breaks("CTA pairs", "not 3"));
  request = {100, kA, request.tensor, request.tile, {3, 2}, 2};
  EXPECT_TRUE(breaks("CTA pairs", "along M"));
  request = {100, kA, request.tensor, {128, 9, 128}, {}, 2};
  EXPECT_TRUE(breaks("CTA pairs", "128 x 9"));
  request.cluster = {1, 3};
  EXPECT_TRUE(breaks("slices", "does not split 3 ways"));
  request = {100, kA, request.tensor, {16, 16, 128}, {1, 4}};
  EXPECT_TRUE(breaks("swizzle period", "512 bytes apart"));
  ask_for_scales();
  request.cluster = {1, 8};
  EXPECT_TRUE(breaks("destination alignment", "64 bytes apart"));
}

TEST_F(TmaRules, Layouts) {
  request.tile[2] = 24;
  EXPECT_TRUE(breaks("box row", "multiple of 16"));
  request.tile[2] = 24;
  lay_out({{{128, 24}}, {{24, 1}}}, Swizzle::kNone);
  EXPECT_TRUE(breaks("box row", "24 values"));
  request.tile[2] = 96;
  request.swizzle = Swizzle::k64B;
  EXPECT_TRUE(breaks("swizzle width", "multiple of 64"));
  lay_out({{{128, 128}}, {{128, 1}}}, Swizzle::k64B);
  EXPECT_TRUE(breaks("swizzle width", "128 bytes"));
  lay_out({{{128, 64}}, {{64, 1}, {2, 8192}}}, Swizzle::k128B);
  EXPECT_TRUE(breaks("swizzle width", "64 bytes"));
  lay_out({{{128, 128}}, {{128, 1}}}, Swizzle::kWidest);
  EXPECT_TRUE(breaks("swizzle width", "needs its swizzle"));
  lay_out({{{64, 128}}, {{128, 1}}}, Swizzle::kNone);
  EXPECT_TRUE(breaks("layout shape", "64 rows, but a CTA holds 128"));
  lay_out({{{128, 64}}, {{128, 1}}}, Swizzle::kNone);
  EXPECT_TRUE(breaks("layout overlap", "stride 64"));
  lay_out({{{128, 1}}, {{128, 128}}}, Swizzle::kNone);
  EXPECT_TRUE(breaks("contiguous side", "column"));
  lay_out({{{128, 144}}, {{128, 1}}}, Swizzle::kNone);
  EXPECT_TRUE(breaks("destination alignment", "144 bytes apart"));
  request = {120, kA, request.tensor, {256, 128, 512}};
  EXPECT_TRUE(breaks("shared memory", "sm_120 has 101376"));
}

TEST_F(TmaRules, Scales) {
  ask_for_scales();
  lay_out({{{128, 4}}, {{4, 1}}}, Swizzle::kNone);
  EXPECT_TRUE(breaks("scale layout", "whole tiles"));
  ask_for_scales();
  request.swizzle = Swizzle::k32B;
  EXPECT_TRUE(breaks("scale layout", "not swizzled"));
  ask_for_scales();
  request.tensor.column_major = true;
  EXPECT_TRUE(breaks("scale layout", "column-major"));
}

TEST_F(TmaRules, FourRows) {
  ask_for_scales();
  request.transfer = kGather4;
  EXPECT_TRUE(breaks("four rows", "tiled scales"));
  request = {100, kA, {kE4m3, 128, 128, 2}, request.tile, {}, 1, kGather4};
  EXPECT_TRUE(breaks("four rows", "rank 2"));
  request = {100, kC, {kE4m3, 128, 128, 0, true}, request.tile, {}, 1, kScatter4};
  EXPECT_TRUE(breaks("four rows", "contiguous rows"));
  request = {100, kA, request.tensor, {6, 8, 128}, {}, 1, kGather4};
  EXPECT_TRUE(breaks("four rows", "runs of 6"));
  request = {100, kA, request.tensor, {8, 8, 16}, {}, 1, kGather4};
  EXPECT_TRUE(breaks("destination alignment", "groups of four rows"));
}

TEST_F(TmaRules, UseOfAPlan) {
  const tma::Plan plan = tma::make_plan(request);
  EXPECT_EQ(plan.copy(0, 0, (1 << 24) - 1).coordinates[1], INT32_MAX - 127);
  EXPECT_REFUSED(plan.copy(0, 0, 1 << 24), "(TMA rule: coordinates)");
  EXPECT_REFUSED(plan.copy(0, 0, -1), "the tile's row");
  EXPECT_REFUSED(plan.copy(1, 0), "rank");
  EXPECT_REFUSED(plan.copy(0, 1), "index");
  EXPECT_REFUSED(plan.copy(0, 0, 0, 0, 1), "batch");
  alignas(16) const std::array<char, 32> bytes{};
  EXPECT_REFUSED(encode(plan, nominal_device(*plan.arch), &bytes[8]), "(TMA rule: address alignment)");
  EXPECT_REFUSED(encode(plan, nominal_device(kSm90), bytes.data()), "(TMA rule: architecture)");
  EXPECT_REFUSED(encode(plan, cpu_device(), bytes.data()), "(TMA rule: architecture)");
}

}  // namespace
}  // namespace blockscale::test
