// Each kind of expert and of shared expert, on every MoE kernel, against the reference.
#include <limits>

#include "ops/moe_fixture.h"

namespace blockscale::test {
namespace {

using enum ActivationFunction;

class MoeExperts : public Moe {
 protected:
  // Forty tokens take the few-token kernels through several launches.
  void check(const MoeShape& shape, const ExpertActivation& activation, bool has_bias) const {
    auto moe = make(shape, Numbers::kTrained, activation, has_bias);
    if (!moe) return;
    for (const int64_t tokens : {1, 40}) EXPECT_TRUE(is_right(*moe, moe->batch(tokens)));
  }

  static Batch with_shared_weights(SeededMoe& moe, int64_t tokens) {
    Batch batch = moe.batch(tokens);
    for (int64_t token = 0; token < tokens; ++token) batch.shared_weights.push_back(moe.random.between(-4, 16) / 8.0);
    return batch;
  }
};

TEST_P(MoeExperts, ComputesPlainAndClampedSwiglu) {
  for (const bool clamped : {false, true}) {
    auto moe = make({4, 2, 416, 160}, Numbers::kTrained, clamped ? kClamped : ExpertActivation{}, clamped);
    if (!moe) continue;
    for (const int64_t tokens : {1, 12, 100}) EXPECT_TRUE(is_right(*moe, moe->batch(tokens))) << "clamped: " << clamped;
  }
}

TEST_P(MoeExperts, ComputesAGeluGate) {
  constexpr ExpertActivation kPlainGelu{.function = ActivationFunction::kGeluTanh};
  constexpr ExpertActivation kClampedGelu{.limit = 2, .up_offset = 1, .function = ActivationFunction::kGeluTanh};
  for (const bool clamped : {false, true}) {
    auto moe = make({4, 2, 128, 96}, Numbers::kTrained, clamped ? kClampedGelu : kPlainGelu, clamped);
    if (!moe) continue;
    for (const int64_t tokens : {1, 40}) EXPECT_TRUE(is_right(*moe, moe->batch(tokens))) << "clamped: " << clamped;
  }
}

// The gate reaches some hundreds on either side, where a careless sigmoid gives infinity over infinity.
TEST_P(MoeExperts, SaturatesOnLargeInputs) {
  auto moe = make({2, 2, 128, 64}, Numbers::kTrained, {.alpha = 1.702F, .limit = 7, .up_offset = 1}, true);
  if (!moe) return;
  Batch batch = moe->batch(20);
  for (double& value : batch.input) value *= 64;
  EXPECT_TRUE(is_right(*moe, batch));
}

TEST_P(MoeExperts, AddsTheSharedExpert) {
  for (const int64_t pieces : {1, 2, 3}) {
    const MoeShape shape{4, 2, 96, 3 * block(), pieces * 3 * block()};
    auto moe = pieces == 3 ? make_trained(shape) : make_exact(shape);
    if (!moe) continue;
    for (const int64_t tokens : {2, 21, 170}) {
      Batch batch = moe->batch(tokens);
      batch.routing.ids[0] = batch.routing.ids[1] = 4;  // Where the shared expert lies in the packed weights.
      ASSERT_TRUE(is_right(*moe, batch));
    }
  }
}

TEST_P(MoeExperts, ComputesTheOtherGates) {
  check({4, 2, 128, 96}, {.function = kGelu}, true);
  check({4, 2, 128, 96}, {.limit = 1, .function = kRelu2}, false);
  check({4, 2, 128, 96}, {.function = kSitu, .situ_beta = 0.5F}, false);
  check({4, 2, 128, 96}, {.function = kSitu, .situ_beta = 2, .situ_linear_beta = 0.75F}, true);
}

// SiLU(0.5) is 0.31, so a clamp before the function would be far off.
TEST_P(MoeExperts, ClampsAfterTheFunction) { check({4, 2, 128, 96}, {.limit = 0.5F, .clamps_after = true}, true); }

TEST_P(MoeExperts, ComputesExpertsWithoutAGate) {
  check({4, 2, 160, 96, 192}, {.function = kRelu2, .gated = false}, true);
  check({3, 2, 96, 288}, {.limit = 1, .function = kRelu2, .gated = false}, false);
}

TEST_P(MoeExperts, WeighsTheInputOfRoutedExpertsOnly) { check({4, 2, 128, 96, 96}, {.weighs_input = true}, false); }

// Each expert has nearly the widest tile's slots. Among that many, SiTU's 11-bit tanh would move some quantized hidden
// value to the next code.
TEST_P(MoeExperts, WeighsTheInputBeforeAnyGate) {
  using enum ActivationFunction;
  for (const ActivationFunction function : {kSilu, kGelu, kSitu}) {
    if (function == kSitu && input_quant() != InputQuant::kAsGiven) continue;
    const ExpertActivation activation{
        .function = function, .weighs_input = true, .situ_beta = function == kSitu ? 2.F : 0};
    auto moe = make({2, 2, 128, 64}, Numbers::kTrained, activation, false);
    if (!moe) continue;
    EXPECT_TRUE(is_right(*moe, moe->batch(157))) << name_of(function);
  }
}

TEST_P(MoeExperts, WeighsTheSharedExpertByToken) {
  auto moe = make_trained({4, 2, 96, 64, 128});
  if (!moe) return;
  for (const int64_t tokens : {1, 40}) EXPECT_TRUE(is_right(*moe, with_shared_weights(*moe, tokens)));
}

TEST_P(MoeExperts, AddsASharedExpertOfItsOwnWidthAndLimit) {
  if (input_quant() == InputQuant::kFp8 && !on_fp8_cores())
    GTEST_SKIP() << "the shared expert's own plan may choose the FP8 tensor cores, which round otherwise";
  MoeDesc desc{format(), dtype(), {4, 2, 96, 64, 160}, kClamped, true, input_quant()};
  desc.shared_limit = std::numeric_limits<float>::infinity();
  auto moe = make(desc, Numbers::kTrained);
  if (!moe) return;
  for (const int64_t tokens : {1, 40}) EXPECT_TRUE(is_right(*moe, with_shared_weights(*moe, tokens)));
}

INSTANTIATE_TEST_SUITE_P(Kernels, MoeExperts, testing::ValuesIn(forced_cases(Op::kMoe)),
                         testing::PrintToStringParamName());

using PlannedMoeExperts = MoeExperts;

TEST_P(PlannedMoeExperts, AddsASharedExpertOfEveryFormat) {
  for (const Format shared_format : kWeightFormats) {
    auto moe = make({.format = format(), .dtype = dtype(), .shape = {4, 2, 96, 64, 64}, .shared_format = shared_format},
                    Numbers::kTrained);
    const Buffer storage(device(), moe->plan.packed_bytes());
    moe->weights = moe->plan.attach(storage.data(), moe->plan.pack(moe->experts, storage.data()).tag());
    for (const int64_t tokens : {1, 300}) EXPECT_TRUE(is_right(*moe, moe->batch(tokens))) << name_of(shared_format);
  }
}

TEST_P(PlannedMoeExperts, RunsBothKindsOfExpertInChunks) {
  auto moe = make({format(), dtype(), {4, 2, 96, 64, 416}}, Numbers::kTrained);
  const Batch batch = with_shared_weights(*moe, 300);
  const MoeTrial trial(*moe, batch);
  MoeArgs args = trial.args();
  args.workspace.bytes = moe->plan.workspace_bytes(70);
  moe->plan.run(moe->weights, args);
  EXPECT_TRUE(matches(*moe, trial.result(), moe->expected(batch)));
}

INSTANTIATE_TEST_SUITE_P(Devices, PlannedMoeExperts, testing::ValuesIn(planned_cases(kWeightFormats)),
                         testing::PrintToStringParamName());

TEST(ExpertChecks, NameWhatIsWrong) {
  const auto plan = [](const ExpertActivation& activation, bool has_bias = false) {
    MoePlan(cpu_device(), {.shape = {2, 1, 32, 32}, .activation = activation, .has_bias = has_bias});
  };
  EXPECT_REFUSED(plan({.gated = false}), "without a gate", "relu2");
  EXPECT_REFUSED(plan({.function = kSitu}), "situ_beta is 0");
  EXPECT_REFUSED(plan({.situ_beta = 4}), "the function is silu");
  EXPECT_REFUSED(plan({.weighs_input = true}, true), "weights_on_input", "biases");

  SeededMoe gated(cpu_device(), {.shape = {2, 1, 32, 32}}, Numbers::kTrained);
  SeededMoe ungated(cpu_device(), {.shape = {2, 1, 32, 32}, .activation = {.function = kRelu2, .gated = false}},
                    Numbers::kTrained);
  EXPECT_REFUSED(gated.plan.pack(ungated.experts), "experts[0].gate is null");
  EXPECT_REFUSED(ungated.plan.pack(gated.experts), "experts[0] has a gate");
  EXPECT_REFUSED(gated.plan.run(ungated.weights, {}), "another plan");
  Batch batch = gated.batch(1);
  batch.shared_weights = {1};
  EXPECT_REFUSED(gated.run(batch), "shared_weights", "no shared expert");
}

}  // namespace
}  // namespace blockscale::test
