#include "ops/backward.h"

#include <algorithm>
#include <numeric>

#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/streams.h"
#include "support/trials.h"

namespace blockscale::test {
namespace {

class Backward : public KernelTest {
 protected:
  // Finds a forward kernel of the same packing, and the activations that it takes.
  void SetUp() override {
    KernelTest::SetUp();
    Problem problem{.op = Op::kMoeBackward, .format = format(), .dtype = dtype(), .m = 1, .n = 64, .k = 64, .top_k = 1};
    if (IsSkipped() || refuses(problem)) return;
    const Packing* const packing = supported_kernels(problem, device(), GetParam().kernel).front()->packing;
    problem.op = forward_op();
    for (const InputQuant quant : kInputQuants) {
      problem.input_quant = quant;
      for (const Verdict& verdict : select(problem, device()).verdicts) {
        if (!forward_.empty() || !verdict.supported() || !suits(quant, format())) continue;
        const Kernel& kernel = *verdict.kernel;
        if ((kernel.packing == packing || kernel.packing->with_odd_rows == packing) && suffices(kernel, problem))
          std::tie(forward_, quant_) = std::tie(verdict.name, quant);
      }
    }
    ASSERT_FALSE(forward_.empty());
    has_odd_rows_ = packing->odd_row_offsets != nullptr;
    if (has_odd_rows_) forward_ += kPatchedSuffix;
    rounds_weights_ = packing->rounding != WeightRounding::kNone;
  }

  virtual Op forward_op() const { return Op::kMoe; }
  virtual bool suffices(const Kernel& kernel, const Problem& /*problem*/) const { return kernel.products != nullptr; }

  // The weights as the kernel's own packing holds them.
  void pack(SeededGemm& gemm) const {
    if (has_odd_rows_) make_odd(gemm.linears.back().weight, gemm.desc.n - 1);
    gemm.weights = gemm.plan.pack(gemm.linears);
  }
  void pack(SeededMoe& moe) const {
    if (!has_odd_rows_) return;
    for (Expert& expert : moe.experts) {
      for (const Linear* linear : {&expert.up, &expert.down}) {
        if (linear->weight.blocks() >= 2) make_odd(linear->weight, 5);
      }
    }
    moe.weights = moe.plan.pack(moe.experts);
  }

  template <class AnyPlan, class Args>
  void run(const AnyPlan& plan, const PackedWeights& weights, int64_t rows, Args args) const {
    const GuardedScratch workspace(device(), backward_workspace_bytes(plan, weights, rows));
    const Stream stream;
    args.workspace = {workspace.data(), workspace.bytes()};
    args.stream = stream.get();
    const Graph graph(stream, [&] { backward(plan, weights, args, GetParam().kernel); });
    graph.replay(stream);
    stream.synchronize();
    workspace.expect_guards_intact("the workspace");
  }

  std::string forward_;
  InputQuant quant_ = InputQuant::kAsGiven;
  bool has_odd_rows_ = false;
  bool rounds_weights_ = false;
};

class GemmBackward : public Backward {
 protected:
  Op forward_op() const override { return Op::kGemm; }
  bool suffices(const Kernel& kernel, const Problem& dense) const override {
    Problem grouped = dense;
    grouped.op = Op::kGroupedGemm;
    return kernel.refuse == nullptr || kernel.refuse(grouped, device()) == nullptr;
  }

  SeededGemm make(Numbers numbers, int64_t n, int64_t k, int64_t groups = 0) const {
    return {device(), {format(), dtype(), n, k, groups, true, quant_}, numbers, forward_};
  }

  // The gradient that the kernel gives, and the reference's.
  std::array<Values, 2> gradients(SeededGemm& gemm, int64_t m, const std::vector<int64_t>& sizes = {}) const {
    pack(gemm);
    const int64_t n = gemm.desc.n;
    const int64_t k = gemm.desc.k;
    const Values grads = seeded_input(gemm.random, gemm.numbers, dtype(), m * n);
    Tensor grad_output(device(), dtype(), m, n, Poison::kNan, {.gap = 8 + round_up(n, 8) - n});
    Tensor on_device(device(), DType::kI32, 1, std::ssize(sizes));
    const Tensor grad_input(device(), dtype(), m, k, Poison::kNan, {.gap = 8});
    grad_output.write(grads);
    on_device.write(sizes);
    run(gemm.plan, gemm.weights, m,
        GemmBackwardArgs{m, grad_output.data(), grad_output.stride(), grad_input.data(), grad_input.stride(),
                         sizes.empty() ? nullptr : on_device.as<int32_t>()});
    Values want(m * k);
    for (int64_t group = 0, row = 0; group < std::ssize(gemm.linears); ++group) {
      const Values weights = reference::dequantize(gemm.linears[group].weight);
      for (const int64_t end = std::min(row + (sizes.empty() ? m : sizes[group]), m); row < end; ++row) {
        for (int64_t at = 0; at < n * k; ++at) want[row * k + at % k] += grads[row * n + at / k] * weights[at];
      }
    }
    return {grad_input.read("the gradient"), want};
  }

  void expect_exact(SeededGemm gemm, int64_t m, const std::vector<int64_t>& sizes = {}) const {
    const auto [got, want] = gradients(gemm, m, sizes);
    EXPECT_TRUE(same_when_rounded(got, want, gemm.desc.k, dtype()))
        << m << " x " << gemm.desc.n << " x " << gemm.desc.k;
  }
};

INSTANTIATE_TEST_SUITE_P(Kernels, GemmBackward, testing::ValuesIn(on_gpu(forced_cases(Op::kGemmBackward))),
                         testing::PrintToStringParamName());

TEST_P(GemmBackward, IsExactOnRaggedShapes) {
  for (const auto [m, n, blocks] : {std::array{1, 1, 1}, {7, 9, 3}, {33, 67, 5}, {161, 130, 11}})
    expect_exact(make(Numbers::kExact, n, std::max(blocks, has_odd_rows_ ? 2 : 1) * block()), m);
}

// These are every width of Hopper's kernel.
TEST_P(GemmBackward, IsExactInGroupsOfEveryHeight) {
  const std::vector<int64_t> sizes{5, 0, 40, -3, 64, 65, 96, 100, 128, 140, 160, 330};
  expect_exact(make(Numbers::kExact, 96, 64, std::ssize(sizes)), 1140, sizes);
}

TEST_P(GemmBackward, IsExactOnTwoSms) {
  use_two_sms();
  expect_exact(make(Numbers::kExact, 260, 288, 3), 50, {20, 0, 1 << 30});
}

TEST_P(GemmBackward, IsCloseOnOrdinaryNumbers) {
  SeededGemm gemm = make(Numbers::kTrained, 192, 96);
  const auto [got, want] = gradients(gemm, 20);
  const auto compare = has_float_scales(format()) ? close_layer : close_product;  // Those weights are rounded.
  EXPECT_TRUE(compare(got, want, 96, dtype()));
}

// A layout may keep the even and the odd rows under different powers of two.
TEST_P(GemmBackward, SumsRowsWhoseScalesDiffer) {
  if (has_float_scales(format())) GTEST_SKIP() << "its scales go by tile";
  for (const int larger : {0, 1}) {
    SeededGemm gemm = make(Numbers::kExact, 8, 64);
    const ScaledMatrix& weight = gemm.linears[0].weight;
    for (int64_t at = 0; at < weight.rows * weight.blocks(); ++at)
      set_scale(weight, at % weight.rows, at / weight.rows, power_of_two_scale(format(), at % 2 == larger ? 2 : -2));
    const auto [got, want] = gradients(gemm, 3);
    EXPECT_TRUE(same_when_rounded(got, want, 64, dtype()));
  }
}

struct LayerGradients {
  Values input;
  Values weights;
  Values shared;
};

// By central differences of the float64 layer. Tokens are independent, so a column moves in all of them at once.
LayerGradients differences(const SeededMoe& moe, Batch batch, const Values& grads) {
  constexpr double kStep = 1e-6;
  const int64_t hidden = moe.desc.shape.hidden;
  const int64_t tokens = std::ssize(batch.input) / hidden;
  const auto of = [&](Values& values) {
    const Values start = values;
    const int64_t cols = std::ssize(values) / tokens;
    Values slopes(values.size());
    for (int64_t index = 0; index < 2 * cols; ++index) {
      const double step = index % 2 == 0 ? kStep : -kStep;
      for (int64_t token = 0; token < tokens; ++token) values[token * cols + index / 2] += step;
      const Values output =
          reference::moe(moe.desc.shape, moe.desc.activation, moe.experts, batch.input, batch.routing.ids,
                         batch.routing.weights, {}, {}, {batch.shared_weights, moe.desc.shared_limit});
      for (int64_t at = 0; at < tokens * hidden; ++at)
        slopes[at / hidden * cols + index / 2] += output[at] * grads[at] / (2 * step);
      values = start;
    }
    return slopes;
  };
  return {of(batch.input), of(batch.routing.weights), of(batch.shared_weights)};
}

// Gate and up are computed again from the rounded weights, while gradients pass through the stored ones. The two agree
// where an element is 0 or 6 under its row's largest scale, a power of two. So the first block is made of those, and
// only it gets inputs.
void escape_rounding(SeededMoe& moe, Values& input) {
  constexpr int kBlock = block_size(Format::kNvfp4);
  const uint32_t largest = power_of_two_scale(Format::kNvfp4, 8);
  for (const Expert& expert : moe.experts) {
    for (const ScaledMatrix& weight : {expert.gate.weight, expert.up.weight}) {
      for (int64_t row = 0; row < weight.rows; ++row) {
        for (int64_t block = 0; block < weight.blocks(); ++block)
          set_scale(weight, row, block, block == 0 ? largest : largest - moe.random.below(24));
        for (int col = 0; col < kBlock; ++col)
          set_code(weight, row, col, encode(6.0F * (static_cast<float>(moe.random.below(3)) - 1), e2m1()));
      }
    }
  }
  moe.weights = moe.plan.pack(moe.experts);
  for (int64_t at = 0; at < std::ssize(input); ++at)
    input[at] = at % moe.desc.shape.hidden < kBlock ? 0.75 * static_cast<double>(moe.random.below(2)) : 0;
}

class MoeBackward : public Backward {
 protected:
  LayerGradients gradients(const SeededMoe& moe, const Batch& batch, const Values& grads, DType ids_dtype) const {
    const MoeTrial trial(moe, batch, {.input = {.gap = 8}, .output = {.gap = 16}, .ids_dtype = ids_dtype});
    const MoeArgs layer = trial.args();
    Tensor grad_output(device(), dtype(), trial.tokens, moe.desc.shape.hidden, Poison::kNan, {.gap = 24});
    const Tensor to_weights(device(), DType::kF32, trial.tokens, moe.desc.shape.top_k);
    const Tensor to_shared(device(), DType::kF32, 1, std::ssize(batch.shared_weights));
    grad_output.write(grads);
    run(moe.plan, moe.weights, trial.tokens,
        MoeBackwardArgs{trial.tokens, layer.input, layer.input_stride, layer.topk_ids, ids_dtype, layer.topk_weights,
                        layer.shared_weights, grad_output.data(), grad_output.stride(), layer.output,
                        layer.output_stride, to_weights.as<float>(),
                        trial.has_shared_weights ? to_shared.as<float>() : nullptr});
    return {trial.result(), to_weights.read("the weights' gradient"), to_shared.read("the shared weights' gradient")};
  }

  // Inputs of 0 and 3/4 pass through any quantizing. Some slots are dead, and the last expert gets none.
  void check(MoeDesc desc, Numbers numbers, int64_t tokens) const {
    std::tie(desc.format, desc.dtype, desc.input_quant) = std::tuple(format(), dtype(), quant_);
    SeededMoe moe(device(), desc, numbers, forward_);
    pack(moe);
    Batch batch = moe.batch(tokens);
    batch.input = seeded_input(moe.random, Numbers::kSparse, dtype(), tokens * desc.shape.hidden);
    for (double& value : batch.input) value *= 0.75;
    if (rounds_weights_) escape_rounding(moe, batch.input);
    for (size_t slot = 0; slot < batch.routing.ids.size(); ++slot) {
      int64_t& id = batch.routing.ids[slot];
      if (slot % 7 == 3 || id == desc.shape.experts - 1) id = slot % 2 == 0 ? -1 : desc.shape.experts;
    }
    if (desc.shape.shared_intermediate > 0)
      batch.shared_weights = seeded_input(moe.random, Numbers::kTrained, dtype(), tokens);
    const Values grads = seeded_input(moe.random, Numbers::kTrained, dtype(), tokens * desc.shape.hidden);
    const LayerGradients got = gradients(moe, batch, grads, DType::kI32);
    const LayerGradients again = gradients(moe, batch, grads, DType::kI64);
    const LayerGradients want = differences(moe, batch, grads);
    // Six roundings to the type lie on the way. The FP8 tensor cores truncate as much as BF16 rounds.
    const double tolerance = dtype() == DType::kBf16 || quant_ == InputQuant::kFp8 ? 8e-3 : 2e-3;
    for (const auto member : {&LayerGradients::input, &LayerGradients::weights, &LayerGradients::shared}) {
      EXPECT_LT(reference::relative_error(got.*member, want.*member), tolerance)
          << name_of(desc.activation.function) << ", " << (got.*member).size() << " values";
      EXPECT_EQ(got.*member, again.*member);
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Kernels, MoeBackward, testing::ValuesIn(on_gpu(forced_cases(Op::kMoeBackward))),
                         testing::PrintToStringParamName());

TEST_P(MoeBackward, MatchesDifferencesOnRaggedGroups) {
  check({.shape = {4, 3, 96, 160}, .has_bias = true}, Numbers::kTrained, 60);
}

TEST_P(MoeBackward, PassesThroughSharedExperts) {
  for (const int64_t width : {64, 96})
    check({.shape = {3, 2, 64, width == 64 ? 32 : 64, width}, .has_bias = true}, Numbers::kTrained, 9);
}

// The activation has one kernel for all back ends.
class ActivationBackward : public MoeBackward {};

std::vector<KernelCase> activation_cases() {
  std::vector<KernelCase> cases = forced_cases(Op::kMoeBackward);
  std::erase_if(cases, [](const KernelCase& one) {
    return !one.kernel.starts_with("sm80_nvfp4") || one.kernel.find("int8") != std::string_view::npos ||
           one.kernel.find("patched") != std::string_view::npos;
  });
  return on_gpu(cases);
}

INSTANTIATE_TEST_SUITE_P(Kernels, ActivationBackward, testing::ValuesIn(activation_cases()),
                         testing::PrintToStringParamName());

TEST_P(ActivationBackward, MatchesDifferencesOfEveryFunction) {
  using enum ActivationFunction;
  for (const ExpertActivation& activation : {ExpertActivation{.function = kGeluTanh},
                                             {.function = kGelu},
                                             {.function = kRelu2},
                                             {.function = kRelu2, .gated = false},
                                             {.function = kSitu, .situ_beta = 1.5F},
                                             {.function = kSitu, .situ_beta = 1.5F, .situ_linear_beta = 2},
                                             {.weighs_input = true}}) {
    check({.shape = {3, 2, 64, 32, 32}, .activation = activation}, Numbers::kTrained, 24);
  }
}

// The gradient jumps at a clamp, so these products are exact, and none is at the limit.
TEST_P(ActivationBackward, IsFlatPastAClamp) {
  for (const ExpertActivation& activation :
       {ExpertActivation{.alpha = 1.702F, .limit = 1.3F, .up_offset = 1}, {.limit = 1.3F, .clamps_after = true}})
    check({.shape = {3, 2, 64, 32, 32}, .activation = activation, .has_bias = true, .shared_limit = 2.3F},
          Numbers::kSparse, 24);
}

TEST(BackwardChecks, RefuseTheCpu) {
  const SeededGemm gemm(cpu_device(), {.n = 8, .k = 32}, Numbers::kExact);
  EXPECT_REFUSED(backward(gemm.plan, gemm.weights, {.m = 1}), "only GPUs");
}

TEST(BackwardChecks, NameWhatIsWrongOnAGpu) {
  SKIP_WITHOUT_GPU();
  SeededMoe moe(cuda_device(0), {.shape = {3, 2, 64, 32}}, Numbers::kTrained);
  const MoeTrial trial(moe, moe.batch(4));
  const GuardedScratch workspace(moe.plan.device(), backward_workspace_bytes(moe.plan, moe.weights, 4));
  const auto with = [&](auto change) {
    MoeBackwardArgs args{.tokens = 4,
                         .input = trial.input.data(),
                         .topk_ids = trial.ids.data(),
                         .topk_weights = trial.factors.as<float>(),
                         .grad_output = trial.input.data(),
                         .grad_input = trial.output.data(),
                         .workspace = {workspace.data(), workspace.bytes()}};
    change(args);
    backward(moe.plan, moe.weights, args);
  };
  using A = MoeBackwardArgs&;
  EXPECT_REFUSED(with([](A a) { a.workspace.bytes -= 1; }), "blockscale_backward_workspace_bytes");
  EXPECT_REFUSED(with([](A a) { a.grad_output = nullptr; }), "grad_output is null");
  EXPECT_REFUSED(with([](A a) { a.grad_output_stride = 65; }), "grad_output", "16");
  EXPECT_REFUSED(with([](A a) { a.grad_output = a.grad_input; }), "grad_input overlaps grad_output");
  EXPECT_REFUSED(with([&](A a) { a.grad_topk_weights = trial.factors.as<float>(); }), "overlaps topk_weights");
  EXPECT_REFUSED(with([&](A a) { a.grad_shared_weights = trial.factors.as<float>(); }), "no shared expert");
  EXPECT_TRUE(trial.output.is_unchanged());
}

}  // namespace
}  // namespace blockscale::test
