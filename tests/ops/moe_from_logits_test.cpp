// A layer that starts from the router's logits gives the bits of the two calls, whichever kernel routes.
#include "ops/moe_fixture.h"

namespace blockscale::test {
namespace {

using enum ScoreFunction;

struct Logits {
  Logits(SeededMoe& moe, const Router& router, int64_t tokens, DType dtype, bool has_bias)
      : values(moe.plan.device(), dtype, tokens, moe.desc.shape.experts, Poison::kNan, {.gap = 3, .offset = 1}),
        bias(moe.plan.device(), DType::kF32, 1, moe.desc.shape.experts),
        ids(moe.plan.device(), DType::kI32, tokens, moe.desc.shape.top_k),
        weights(moe.plan.device(), DType::kF32, tokens, moe.desc.shape.top_k),
        args{router,
             tokens,
             moe.desc.shape.experts,
             moe.desc.shape.top_k,
             values.data(),
             dtype,
             values.stride(),
             has_bias ? bias.as<float>() : nullptr,
             ids.as<int32_t>(),
             weights.as<float>()} {
    Random random(tokens);
    values.write(seeded_input(random, Numbers::kTrained, dtype, tokens * args.experts));
    bias.write(seeded_input(random, Numbers::kTrained, DType::kF32, args.experts));
  }

  std::vector<int32_t> chosen(const Device& device) const {
    std::vector<int32_t> copy(args.tokens * args.top_k);
    copy_bytes(device, copy.data(), ids.data(), std::ssize(copy) * 4);
    return copy;
  }

  Tensor values;
  Tensor bias;
  Tensor ids;
  Tensor weights;
  RouteArgs args;
};

MoeArgs from_logits(const MoeTrial& trial, const RouteArgs& router) {
  MoeArgs args = trial.args();
  args.topk_ids = args.topk_weights = nullptr;
  args.route = &router;
  return args;
}

class MoeFromLogits : public Moe {
 protected:
  void expect_the_two_calls(SeededMoe& moe, const Router& router, int64_t tokens, DType dtype, bool has_bias) const {
    const Batch batch = moe.batch(tokens);
    const Logits apart(moe, router, tokens, dtype, has_bias);
    const MoeTrial second_call(moe, batch);
    MoeArgs args = second_call.args();
    args.topk_ids = apart.args.topk_ids;
    args.topk_weights = apart.args.topk_weights;
    route(device(), apart.args);
    moe.plan.run(moe.weights, args);

    const Logits joined(moe, router, tokens, dtype, has_bias);
    const MoeTrial one_call(moe, batch);
    moe.plan.run(moe.weights, from_logits(one_call, joined.args));
    EXPECT_TRUE(same_values(one_call.result(), second_call.result(), moe.desc.shape.hidden)) << tokens << " tokens";
    EXPECT_TRUE(same_values(joined.weights.read("the weights"), apart.weights.read("the weights"), apart.args.top_k));
    EXPECT_EQ(joined.chosen(device()), apart.chosen(device()));
  }
};

TEST_P(MoeFromLogits, GivesTheBitsOfTheTwoCalls) {
  auto moe = make_trained({160, 3, 64, 32, 32});
  if (!moe) return;
  for (const int64_t tokens : {1, 7, 40}) {
    expect_the_two_calls(*moe, {}, tokens, dtype(), false);
    expect_the_two_calls(*moe, {kSigmoid, true, 8, 3, 2.5F}, tokens, DType::kF32, true);
  }
  moe = make_trained({6, 1, 64, 32});  // There are more tokens than a CTA has warps.
  expect_the_two_calls(*moe, {kSqrtSoftplus}, 29, dtype(), true);
  moe = make_trained({4, 2, 4160, 32});  // Without clusters, each product has a launch that routes.
  expect_the_two_calls(*moe, {}, 2, dtype(), false);
}

std::vector<KernelCase> cases() {
  std::vector<KernelCase> all = forced_cases(Op::kMoe);
  std::erase_if(all, [](const KernelCase& one) {
    return !one.kernel.ends_with("_few") || one.input_quant != InputQuant::kAsGiven;
  });
  const std::vector<KernelCase> planned = planned_cases(std::array{Format::kNvfp4});
  all.insert(all.end(), planned.begin(), planned.end());
  return all;
}

INSTANTIATE_TEST_SUITE_P(Kernels, MoeFromLogits, testing::ValuesIn(cases()), testing::PrintToStringParamName());

TEST(MoeFromLogitsArguments, MustBeTheLayers) {
  SeededMoe moe(cpu_device(), {Format::kNvfp4, DType::kBf16, {4, 2, 32, 32}}, Numbers::kTrained);
  const MoeTrial trial(moe, moe.batch(3));
  Logits logits(moe, {}, 3, DType::kF32, false);
  MoeArgs both = trial.args();
  both.route = &logits.args;
  EXPECT_REFUSED(moe.plan.run(moe.weights, both), "topk_ids and topk_weights must be null");
  logits.args.top_k = 1;
  EXPECT_REFUSED(moe.plan.run(moe.weights, from_logits(trial, logits.args)), "3 tokens and 1 of 4", "2 of 4");
  logits.args.top_k = 2;
  logits.args.topk_weights = trial.input.as<float>();
  EXPECT_REFUSED(moe.plan.run(moe.weights, from_logits(trial, logits.args)), "topk_weights overlaps input");
  EXPECT_TRUE(trial.output.is_unchanged());
}

}  // namespace
}  // namespace blockscale::test
