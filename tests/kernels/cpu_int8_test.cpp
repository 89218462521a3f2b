// The 8-bit activation mode: its rounding, its range, and what it costs in accuracy.
#include <algorithm>
#include <cmath>

#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/trials.h"

namespace blockscale::test {
namespace {

std::vector<KernelCase> int8_cases() {
  std::vector<KernelCase> cases = forced_cases(Op::kGemm);
  std::erase_if(cases,
                [](const KernelCase& one) { return one.input_quant != InputQuant::kInt8 || one.dtype != DType::kF32; });
  return cases;
}

class CpuInt8 : public KernelTest {
 protected:
  // A matrix of one block's width, with the given code at each place.
  template <class Code>
  SeededGemm make(int64_t rows, const Code& code_at) const {
    SeededGemm gemm(device(), {format(), dtype(), rows, block(), 0, false, input_quant()}, Numbers::kExact,
                    GetParam().kernel);
    gemm.linears = {gemm.store.blank(format(), rows, block())};
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < block(); ++col) set_code(gemm.linears[0].weight, row, col, code_at(row, col));
    }
    gemm.weights = gemm.plan.pack(gemm.linears);
    return gemm;
  }
  // Its output is its input, as quantized.
  SeededGemm identity() const {
    return make(block(), [](int64_t row, int64_t col) { return row == col ? encode(1, e2m1()) : 0; });
  }
  static Values one_block(Values start) {
    start.resize(block());
    return start;
  }
};

TEST_P(CpuInt8, RoundsToTheNearestStepOfItsBlockWithTiesToEven) {
  const Values input = one_block({-254, 1, 3, 5, -1, -3, 0.99, 1.01, 253, 200.9, 254});
  const Values want = one_block({-254, 0, 4, 4, 0, -4, 0, 2, 252, 200, 254});
  EXPECT_TRUE(same_values(identity().run(input), want, block()));
  EXPECT_TRUE(same_values(identity().expected(input), want, block()));
}

// llama.cpp keeps a block's scale in FP16, which would hold neither end.
TEST_P(CpuInt8, KeepsTheRangeOfFp32AndZerosWhatIsBelowIt) {
  const SeededGemm gemm = identity();
  for (const double unit : {0x1p-126, 0x1p-60, 0x1p100}) {
    const Values input = one_block({127 * unit, -5 * unit, unit});
    EXPECT_TRUE(same_values(gemm.run(input), input, block())) << unit;
  }
  for (const double tiny : {0.0, 0x1p-149, 0x1p-121}) {
    EXPECT_TRUE(same_values(gemm.run(one_block({tiny, -tiny})), one_block({}), block())) << tiny;
  }
}

// Some kernels sum a block in 16 bits, with an offset that only cancels at its end.
TEST_P(CpuInt8, HoldsTheLargestSums) {
  const SeededGemm gemm = make(2, [](int64_t row, int64_t) { return encode(row == 0 ? 6 : -6, e2m1()); });
  for (const double value : {127.0, -127.0}) {
    const double sum = 6 * value * static_cast<double>(block());
    for (const int64_t rows : {1, 40}) {
      EXPECT_TRUE(same_values(gemm.run(Values(rows * block(), value)), repeated(Values{sum, -sum}, 2 * rows), 2));
    }
  }
}

// Far closer to the reference that quantizes than that one is to the reference that does not.
TEST_P(CpuInt8, ALayerFollowsItsModel) {
  SeededMoe moe(device(), {format(), dtype(), {4, 2, 416, 160, 160}, {}, true, input_quant()}, Numbers::kTrained,
                GetParam().kernel);
  const Batch batch = moe.batch(60);
  const Values got = moe.run(batch);
  EXPECT_LT(reference::relative_error(got, moe.expected(batch)), 3e-4);
  moe.desc.input_quant = InputQuant::kAsGiven;
  const double cost = reference::relative_error(got, moe.expected(batch));
  EXPECT_GT(cost, 3e-3);
  EXPECT_LT(cost, 1.5e-2);
}

INSTANTIATE_TEST_SUITE_P(Kernels, CpuInt8, testing::ValuesIn(int8_cases()), testing::PrintToStringParamName());

TEST(CpuInt8Plans, RefuseFp8Weights) {
  EXPECT_REFUSED(GemmPlan(cpu_device(), {Format::kMxfp8E4m3, DType::kBf16, 8, 64, 0, false, InputQuant::kInt8}),
                 "takes nvfp4 or mxfp4, not mxfp8");
}

TEST(CpuInt8Plans, ShareWeightsWithPlansThatDoNotQuantize) {
  SeededGemm plain(cpu_device(), {Format::kMxfp4, DType::kF32, 70, 96}, Numbers::kTrained);
  SeededGemm int8(cpu_device(), {Format::kMxfp4, DType::kF32, 70, 96, 0, false, InputQuant::kInt8}, Numbers::kTrained);
  const Values input = int8.input(5);
  int8.weights = std::move(plain.weights);
  EXPECT_TRUE(close_product(int8.run(input), int8.expected(input), 70, DType::kF32));
}

}  // namespace
}  // namespace blockscale::test
