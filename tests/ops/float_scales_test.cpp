// What is particular to FP8 weights with float scales. Every other test of a kernel also takes them.
#include <cmath>

#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/trials.h"

namespace blockscale::test {
namespace {

constexpr std::array kOnlyFp8{Format::kFp8};

class FloatScales : public KernelTest {
 protected:
  SeededGemm make(int64_t n, int64_t k) const { return {device(), {Format::kFp8, dtype(), n, k}, Numbers::kExact}; }

  template <class ScaleAt>
  static void pack_with(SeededGemm& gemm, ScaleAt scale_at) {
    const ScaledMatrix& weight = gemm.linears[0].weight;
    for (int64_t row = 0; row < weight.rows; ++row) {
      for (int64_t block = 0; block < weight.blocks(); ++block)
        set_float_scale(weight, row, block, scale_at(row, block));
    }
    gemm.weights = gemm.plan.pack(gemm.linears);
  }

  static void check(SeededGemm& gemm) {
    for (const int64_t m : {1, 20, 300}) {
      const Values input = gemm.input(m);
      EXPECT_TRUE(close_layer(gemm.run(input), gemm.expected(input), gemm.desc.n, gemm.desc.dtype)) << "m = " << m;
    }
  }
};

TEST_P(FloatScales, DecodeEveryCode) {
  WeightStore store;
  const Linear linear = every_code(store, Format::kFp8, 120, false, false);
  SeededGemm gemm = make(linear.weight.rows, linear.weight.cols);
  gemm.linears = {linear};
  gemm.weights = gemm.plan.pack(gemm.linears);
  const Values input(linear.weight.cols, 1);
  EXPECT_TRUE(same_when_rounded(gemm.run(input), gemm.expected(input), linear.weight.rows, dtype()));
}

TEST_P(FloatScales, MayBeZero) {
  SeededGemm gemm = make(96, 160);
  pack_with(gemm, [](int64_t row, int64_t block) { return (row / 32 + block) % 3 == 0 ? 0 : 0.3F; });
  check(gemm);
  pack_with(gemm, [](int64_t row, int64_t) { return static_cast<float>(row % 3) * 0.3F; });
  check(gemm);
}

// A GPU's accumulators change their unit at each of the 512 tiles, and the roundings must not add up.
TEST_P(FloatScales, MayDifferWidelyAlongALongRow) {
  SeededGemm gemm = make(64, 16384);
  pack_with(gemm, [](int64_t row, int64_t block) {
    return std::ldexp(0.01F + 1e-5F * static_cast<float>(block), -static_cast<int>((row / 32 + block) % 5) * 10);
  });
  check(gemm);
}

TEST_P(FloatScales, AreRefusedIfUnsound) {
  SeededGemm gemm = make(64, 64);
  EXPECT_REFUSED(pack_with(gemm, [](int64_t row, int64_t) { return row == 9 ? NAN : 1; }), "row 9");
  EXPECT_REFUSED(pack_with(gemm, [](int64_t, int64_t) { return -1.0F; }), "not negative");
}

TEST_P(FloatScales, OfEachBlockRunOnlyOnTheCpu) {
  SeededGemm gemm = make(64, 64);
  const auto pack = [&] {
    pack_with(gemm, [](int64_t row, int64_t block) { return static_cast<float>(1 + row + block) / 64; });
  };
  if (GetParam().gpu) {
    EXPECT_REFUSED(pack(), "32 x 32");
  } else {
    pack();
    check(gemm);
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, FloatScales, testing::ValuesIn(planned_cases(kOnlyFp8)),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace blockscale::test
