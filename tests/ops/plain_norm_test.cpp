// The norm with an unquantized output, beside float64.
#include "ops/norm.h"
#include "reference/training.h"
#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/tensor.h"

namespace blockscale::test {
namespace {

class PlainNorm : public KernelTest {
 protected:
  void expect_right(int64_t rows, int64_t cols, const Norm& kind, bool adds) const {
    Random random(rows, cols);
    const auto seeded = [&](Tensor& tensor, int64_t count) {
      Values values = seeded_input(random, Numbers::kTrained, dtype(), count);
      tensor.write(values);
      return values;
    };
    Tensor input(device(), dtype(), rows, cols, Poison::kNan, {.gap = 8});
    Tensor residual(device(), dtype(), rows, cols, Poison::kNan, {.gap = 16});
    Tensor gamma(device(), dtype(), 1, cols);
    Tensor beta(device(), dtype(), 1, cols);
    const Tensor output(device(), dtype(), rows, cols, Poison::kNan, {.gap = 24});
    const Tensor rsigma(device(), DType::kF32, rows, 1);
    Values x = seeded(input, rows * cols);
    const Values addend = seeded(residual, rows * cols);
    for (size_t at = 0; adds && at < x.size(); ++at) x[at] = rounded(x[at] + addend[at], dtype());
    const bool centres = kind.kind == NormKind::kLayer;
    const Values gammas = seeded(gamma, cols);
    const reference::Normalized want = reference::normalize(kind, x, gammas, centres ? seeded(beta, cols) : Values{});

    norm(device(), {.dtype = dtype(),
                    .rowwise = false,
                    .call = {.norm = kind,
                             .input = input.data(),
                             .input_stride = input.stride(),
                             .residual = adds ? residual.data() : nullptr,
                             .residual_stride = residual.stride(),
                             .sum = adds ? residual.data() : nullptr,
                             .sum_stride = residual.stride(),
                             .gamma = gamma.data(),
                             .beta = centres ? beta.data() : nullptr,
                             .rsigma = centres ? rsigma.as<float>() : nullptr,
                             .output = output.data(),
                             .output_stride = output.stride()},
                    .rows = rows,
                    .cols = cols});
    EXPECT_TRUE(close_product(output.read("the output"), want.y, cols, dtype())) << rows << " x " << cols;
    EXPECT_TRUE(same_values(residual.read("the sum"), adds ? x : addend, cols));
    EXPECT_EQ(rsigma.is_unchanged(), !centres);
    if (!centres) return;
    EXPECT_TRUE(close_product(rsigma.read("rsigma"), want.rsigma, 1, DType::kF32));
  }
};

TEST_P(PlainNorm, MatchesFloat64AtEveryWidth) {
  for (const auto& [rows, cols] : {std::pair{1, 16}, {19, 128}, {3, 256}, {2, 272}, {1, 2880}, {2, 8192 + 48}}) {
    expect_right(rows, cols, {}, true);
    expect_right(rows, cols, {.zero_centered_gamma = true, .epsilon = 0.25F}, false);
    expect_right(rows, cols, {.kind = NormKind::kLayer}, true);
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, PlainNorm, testing::ValuesIn(planned_cases(std::array{Format::kMxfp8E4m3})),
                         testing::PrintToStringParamName());

TEST(PlainNormArguments, AreChecked) {
  const Tensor rows(cpu_device(), DType::kBf16, 3, 32);
  NormArgs args{.rowwise = false, .call = {.input = rows.data(), .gamma = rows.data()}, .rows = 1, .cols = 32};
  EXPECT_REFUSED(norm(cpu_device(), args), "output is null");
  args.call.output = rows.data();
  EXPECT_REFUSED(norm(cpu_device(), args), "output overlaps input");
  args.cols = 24;
  EXPECT_REFUSED(norm(cpu_device(), args), "cols is 24");
  args.rowwise = true;
  EXPECT_REFUSED(norm(cpu_device(), args), "rowwise and columnwise must be null");
}

}  // namespace
}  // namespace blockscale::test
