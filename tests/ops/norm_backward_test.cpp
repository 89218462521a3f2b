#include <gtest/gtest.h>

#include "base/parallel.h"
#include "ops/norm.h"
#include "reference/training.h"
#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/tensor.h"

namespace blockscale::test {
namespace {

// One call, on guarded and poisoned memory.
struct BackwardTrial {
  BackwardTrial(const Device& where, DType dtype, const Norm& norm, int64_t rows, int64_t cols)
      : device(where),
        input(device, dtype, rows, cols, Poison::kNan, {rows % 2 * 8, 8}),
        grad_output(device, dtype, rows, cols, Poison::kNan, {rows % 3 * 8}),
        grad_input(device, dtype, rows, cols, Poison::kNan, {rows % 4 * 8}),
        gamma(device, dtype, 1, cols),
        rsigma(device, DType::kF32, rows, 1),
        mean(device, DType::kF32, rows, 1),
        grad_gamma(device, DType::kF32, 1, cols, Poison::kNan, {0, 1}),
        grad_beta(device, DType::kF32, 1, cols) {
    Random random(rows, cols);
    Values x = seeded_input(random, Numbers::kTrained, dtype, rows * cols);
    Values grad = seeded_input(random, Numbers::kTrained, dtype, rows * cols);
    for (size_t at = 0; at < x.size(); ++at) {  // Off centre and correlated, so that no term is small.
      x[at] = rounded((x[at] + 0.5) * static_cast<double>(1 + at / cols % 3), dtype);
      grad[at] = rounded(grad[at] + x[at] / 2, dtype);
    }
    Values weights = seeded_input(random, Numbers::kTrained, dtype, cols);
    for (double& weight : weights) weight = rounded(1 + weight / 2, dtype);
    const reference::Normalized forward = reference::normalize(norm, x, weights);
    want = reference::norm_gradients(norm, x, weights, grad);
    input.write(x);
    grad_output.write(grad);
    gamma.write(weights);
    rsigma.write(forward.rsigma);
    mean.write(forward.mean);
    const bool centres = norm.kind == NormKind::kLayer;
    args = {dtype,
            rows,
            cols,
            0,
            {norm, input.data(), input.stride(), gamma.data(), rsigma.as<float>(), centres ? mean.as<float>() : nullptr,
             grad_output.data(), grad_output.stride(), grad_input.data(), grad_input.stride(), grad_gamma.as<float>(),
             centres && rows % 3 != 1 ? grad_beta.as<float>() : nullptr}};
  }

  void run(Poison poison = Poison::kNan) {
    const GuardedScratch workspace(device, args.workspace_bytes = norm_backward_workspace_bytes(device, args), poison);
    args.call.workspace = workspace.data();
    norm_backward(device, args);
    workspace.expect_guards_intact("the workspace");
  }

  Device device;
  Tensor input;
  Tensor grad_output;
  Tensor grad_input;
  Tensor gamma;
  Tensor rsigma;
  Tensor mean;
  Tensor grad_gamma;
  Tensor grad_beta;
  reference::NormGradients want;
  NormBackwardArgs args;
};

class NormBackward : public KernelTest {};

std::vector<KernelCase> backward_cases() {
  std::vector<KernelCase> cases;
  for (const bool gpu : {false, true}) {
    for (const DType dtype : {DType::kBf16, DType::kF16, DType::kF32})
      cases.push_back({gpu, {}, Format::kMxfp8E4m3, dtype});
  }
  return cases;
}

INSTANTIATE_TEST_SUITE_P(Devices, NormBackward, testing::ValuesIn(backward_cases()), testing::PrintToStringParamName());

TEST_P(NormBackward, MatchesFloat64) {
  for (const auto [rows, cols] :
       {std::array{0, 32}, {1, 16}, {2500, 48}, {37, 2880}, {21, 7168}, {3, 8192}, {5, 8208}, {2, 32768}}) {
    for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
      SCOPED_TRACE(fmt::format("[{}, {}], kind {}", rows, cols, static_cast<int>(kind)));
      BackwardTrial trial(device(), dtype(), {kind, rows % 2 == 1}, rows, cols);
      trial.run();
      EXPECT_TRUE(close_product(trial.grad_input.read("grad_input"), trial.want.input, cols, dtype()));
      EXPECT_TRUE(close_product(trial.grad_gamma.read("grad_gamma"), trial.want.gamma, cols, DType::kF32));
      if (trial.args.call.grad_beta == nullptr) continue;
      EXPECT_TRUE(close_product(trial.grad_beta.read("grad_beta"), trial.want.beta, cols, DType::kF32));
    }
  }
}

TEST_P(NormBackward, RepeatsBitForBit) {
  BackwardTrial trial(device(), dtype(), {}, 700, 272);
  trial.run();
  const Values first = trial.grad_gamma.read("grad_gamma");
  for (const int threads : {1, 3}) {
    const ThreadScope scope(threads);
    trial.run(Poison::kNoise);
    EXPECT_TRUE(same_values(trial.grad_gamma.read("grad_gamma"), first, 272));
  }
}

TEST(NormBackwardChecks, NameWhatIsWrong) {
  const BackwardTrial trial(cpu_device(), DType::kBf16, {}, 4, 64);
  const GuardedScratch workspace(cpu_device(), 4096);
  const auto with = [&](auto change) {
    NormBackwardArgs args = trial.args;
    args.call.workspace = workspace.data();
    args.workspace_bytes = workspace.bytes();
    change(args, args.call);
    norm_backward(cpu_device(), args);
  };
  using A = NormBackwardArgs&;
  using C = NormBackwardCall&;
  EXPECT_REFUSED(with([](A a, C) { a.cols = 40; }), "cols is 40", "multiple of 16");
  EXPECT_REFUSED(with([](A a, C) { a.workspace_bytes = 8; }), "workspace_bytes is 8");
  EXPECT_REFUSED(with([](A, C c) { c.norm.kind = NormKind::kNone; }), "kind is 2");
  EXPECT_REFUSED(with([](A, C c) { c.grad_beta = c.grad_gamma; }), "grad_beta is given");
  EXPECT_REFUSED(with([](A, C c) { c.rsigma = nullptr; }), "rsigma is null");
  EXPECT_REFUSED(with([&](A, C c) { c.grad_input = trial.input.data(); }), "grad_input overlaps input");
  EXPECT_TRUE(trial.grad_input.is_unchanged());
}

}  // namespace
}  // namespace blockscale::test
