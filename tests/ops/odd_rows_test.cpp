// Weights with a few scales that do not fold, on every kernel that can be patched.
#include "ops/moe_fixture.h"

namespace blockscale::test {
namespace {

std::vector<KernelCase> patched_cases(Op op) {
  const Selection every = select({.op = op, .m = 1, .n = 32, .k = 32, .top_k = 1}, cpu_device());
  std::vector<KernelCase> cases = forced_cases(op);
  std::erase_if(cases, [&](const KernelCase& one) {
    return patched_twin(*std::ranges::find(every.verdicts, one.kernel, &Verdict::name)->kernel) == nullptr;
  });
  return on_gpu(cases);
}

class OddGemm : public KernelTest {
 protected:
  // The first group has no odd row if there are several, and the last row of the others is odd.
  std::optional<SeededGemm> make(int64_t n, int64_t groups) const {
    const GemmDesc desc{format(), dtype(),      n, 288, groups == 0 && takes_only_groups() ? 1 : groups,
                        true,     input_quant()};
    if (refuses(problem_of(desc))) return std::nullopt;
    std::optional<SeededGemm> gemm(std::in_place, device(), desc, Numbers::kSparse,
                                   std::string(GetParam().kernel) + "_patched");
    for (const Linear& linear : std::span(gemm->linears).subspan(groups > 1 ? 1 : 0)) {
      for (const int64_t row : {int64_t{70}, n - 1}) make_odd(linear.weight, row);
      // K is an odd count of chunks, so on FP8 the band before reads this scale, as one that makes a NaN.
      if (format() == Format::kMxfp4) set_scale(linear.weight, 71, 0, 124);
      for (int col = 0; format() == Format::kMxfp4 && col < 32; ++col)
        set_code(linear.weight, 71, col, col < 8 ? col : 0);
    }
    gemm->weights = gemm->plan.pack(gemm->linears);
    EXPECT_TRUE(gemm->plan.kernel_for(gemm->weights, 1).name.ends_with("_patched"));
    return gemm;
  }

  // An MX odd row's tiny weight gets no input, since a sum that it is lost in would depend on its order.
  static Values input_of(SeededGemm& gemm, int64_t m) {
    Values input = gemm.input(m);
    for (int64_t row = 0; row < m && format() != Format::kNvfp4; ++row) input[row * gemm.desc.k + 3] = 0;
    return input;
  }

  static auto comparison() { return input_quant() == InputQuant::kNvfp4 ? close_product : same_when_rounded; }
};

TEST_P(OddGemm, IsExactAsADenseProduct) {
  for (const int64_t n : {131, 200}) {
    auto gemm = make(n, 0);
    for (const int64_t m : {1, 45, 300}) {
      const Values input = input_of(*gemm, m);
      ASSERT_TRUE(comparison()(gemm->run(input), gemm->expected(input), n, dtype())) << m << " x " << n;
    }
  }
}

TEST_P(OddGemm, IsExactInGroups) {
  auto gemm = make(136, 4);
  if (!gemm) return;
  const std::vector<int64_t> sizes{9, 170, 0, 33};
  const Values input = input_of(*gemm, 215);
  EXPECT_TRUE(comparison()(gemm->run(input, sizes), gemm->expected(input, sizes), 136, dtype()));
}

// The first kernel must leave the odd rows of C for the patch to read.
TEST_P(OddGemm, AddsToItsOwnOutput) {
  auto gemm = make(136, 0);
  const Values input = input_of(*gemm, 20);
  const Values before = seeded_input(gemm->random, Numbers::kExact, dtype(), int64_t{20} * 136);
  GemmTrial trial(*gemm, input);
  trial.output.write(before);
  GemmArgs args = trial.args();
  args.linear = {1, 2, args.output, args.output_stride};
  gemm->plan.run(gemm->weights, args);
  Values want = gemm->expected(input);
  for (size_t at = 0; at < want.size(); ++at) want[at] += 2 * before[at];
  EXPECT_TRUE(comparison()(trial.result(), want, 136, dtype()));
}

// A captured graph has the layout built in, so packing again must not change it.
TEST_P(OddGemm, KeepsTheLayoutThatTheForcedNameSays) {
  auto gemm = make(136, 0);
  const GemmPlan plain(device(), gemm->desc, GetParam().kernel);
  EXPECT_REFUSED(plain.pack(gemm->linears), "cannot hold these weights exactly");
  const SeededGemm ordinary(device(), gemm->desc, Numbers::kSparse, GetParam().kernel);
  EXPECT_EQ(gemm->plan.pack(ordinary.linears).tag(), gemm->weights.tag());
}

INSTANTIATE_TEST_SUITE_P(Kernels, OddGemm, testing::ValuesIn(patched_cases(Op::kGemm)),
                         testing::PrintToStringParamName());

using OddMoe = Moe;

TEST_P(OddMoe, IsRightWithOddRowsInEachMatrix) {
  for (const ExpertActivation& activation :
       {kClamped, ExpertActivation{.function = ActivationFunction::kRelu2, .gated = false}}) {
    auto moe = make({5, 2, 160, 96}, Numbers::kTrained, activation, true);
    if (!moe) continue;
    moe->plan = MoePlan(device(), moe->desc, std::string(GetParam().kernel) + "_patched");
    if (is_block_scaled(input_quant())) thin_first_product(*moe);
    if (activation.gated) make_odd(moe->experts[0].gate.weight, 7);
    make_odd(moe->experts[1].up.weight, 95);
    make_odd(moe->experts[1].down.weight, 0);
    make_odd(moe->experts[4].down.weight, 159);
    moe->weights = moe->plan.pack(moe->experts);
    ASSERT_TRUE(moe->weights.has_odd_rows());
    for (const int64_t tokens : {1, 150}) ASSERT_TRUE(is_right(*moe, moe->batch(tokens)));
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, OddMoe, testing::ValuesIn(patched_cases(Op::kMoe)),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace blockscale::test
