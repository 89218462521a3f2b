// What holds for any shape, routing and placement, on every kernel that this CPU can run.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/limits.h"
#include "ops/route.h"
#include "property/generators.h"
#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/trials.h"

namespace blockscale::test {
namespace {

KernelCase any_kernel(Op op, bool may_round_activations = false) {
  std::vector<KernelCase> cases = forced_cases(op);
  std::erase_if(cases, [&](const KernelCase& each) {
    const Problem problem{op, each.format, each.dtype, 1, 32, 32, 1, 1, 0, false, each.input_quant};
    const auto runs = [&](const Verdict& verdict) { return verdict.name == each.kernel && verdict.supported(); };
    return (each.input_quant != InputQuant::kAsGiven && !may_round_activations) ||
           std::ranges::none_of(select(problem, cpu_device()).verdicts, runs);
  });
  const KernelCase chosen = one_of(cases);
  RC_LOG() << chosen << '\n';
  return chosen;
}

Surroundings any_surroundings() {
  return {.poison = one_of(std::array{Poison::kNan, Poison::kZeros, Poison::kNoise}),
          .input = {between(0, 9), between(0, 9)},
          .output = {between(0, 9), between(0, 9)},
          .ids_dtype = any_flag() ? DType::kI64 : DType::kI32};
}

// Mostly up to `highest`, and otherwise anything that the type holds: an I64 may look valid in its low half.
int64_t hostile_integer(Random& random, int64_t highest, DType dtype) {
  const int64_t near = random.below(highest + 2) - 1;
  if (random.below(4) != 0) return near;
  if (dtype == DType::kI32) return static_cast<int32_t>(random.bits());
  return static_cast<int64_t>(random.bits() << 32) + std::max<int64_t>(near, 0);
}

MoeDesc any_layer(const KernelCase& kernel) {
  const int64_t block = block_size(kernel.format);
  const int64_t width = between(1, 3) * block;
  return {kernel.format,
          kernel.dtype,
          {between(1, 9), between(1, 5), between(1, 5) * block, width, between(0, 2) * width},
          {.alpha = 0},  // The sigmoid is then exactly a half.
          any_flag(),
          kernel.input_quant};
}

RC_GTEST_PROP(AnyGemm, IsExactWhateverItsGroupSizes, ()) {
  const KernelCase kernel = any_kernel(Op::kGemm);
  const GemmDesc desc{kernel.format, kernel.dtype, between(1, 100), between(1, 9) * block_size(kernel.format),
                      between(0, 5), any_flag()};
  SeededGemm gemm(cpu_device(), desc, Numbers::kExact, kernel.kernel);
  gemm.random = any_random();
  const int64_t m = between(0, 70);
  std::vector<int64_t> sizes(desc.groups);
  for (int64_t& size : sizes) size = hostile_integer(gemm.random, m / 2, DType::kI32);
  const Values input = gemm.input(m);
  RC_ASSERT_THAT(
      same_when_rounded(gemm.run(input, sizes, any_surroundings()), gemm.expected(input, sizes), desc.n, desc.dtype));
}

// As tensor parallelism cuts a weight: a view of some columns, which start on any block.
RC_GTEST_PROP(AnyGemm, IsTheSumOfItsShardsAlongK, ()) {
  const Format format = any_format();
  const int64_t blocks = between(2, 12);
  const int64_t cut = between(1, blocks - 1) * block_size(format);
  SeededGemm whole(cpu_device(), {format, DType::kF32, between(1, 70), blocks * block_size(format)}, Numbers::kExact);
  const GemmTrial trial(whole, whole.input(between(1, 20)));
  Values sum(trial.m * whole.desc.n);
  for (const auto& [first, k] : {std::pair<int64_t, int64_t>{0, cut}, {cut, whole.desc.k - cut}}) {
    Linear shard = whole.linears[0];
    shard.weight.cols = k;
    shard.weight.codes += code_bytes(format, first);
    shard.weight.scales += first / block_size(format);
    const GemmPlan plan(cpu_device(), {format, DType::kF32, whole.desc.n, k});
    GemmArgs args = trial.args();
    args.input = trial.input.as<float>() + first;
    plan.run(plan.pack({&shard, 1}), args);
    std::ranges::transform(sum, trial.result(), sum.begin(), std::plus{});
  }
  trial.enqueue();
  RC_ASSERT_THAT(same_values(sum, trial.result(), whole.desc.n));
}

RC_GTEST_PROP(AnyLayer, IsExactWhateverItsIds, ()) {
  const KernelCase kernel = any_kernel(Op::kMoe);
  SeededMoe moe(cpu_device(), any_layer(kernel), Numbers::kSparse, kernel.kernel);
  moe.random = any_random();
  const Surroundings around = any_surroundings();
  Batch batch = moe.batch(between(0, 40));
  for (int64_t& id : batch.routing.ids) id = hostile_integer(moe.random, moe.desc.shape.experts, around.ids_dtype);
  RC_ASSERT_THAT(same_when_rounded(moe.run(batch, around), moe.expected(batch), moe.desc.shape.hidden, kernel.dtype));
}

RC_GTEST_PROP(AnyToken, HasTheSameBitsInAnyPlaceAndCompany, ()) {
  const KernelCase kernel = any_kernel(Op::kMoe, /*may_round_activations=*/true);
  MoeDesc desc = any_layer(kernel);
  desc.activation = {};
  SeededMoe moe(cpu_device(), desc, Numbers::kTrained, kernel.kernel);
  moe.random = any_random();
  const int64_t tokens = between(1, 30);
  const Batch batch = moe.batch(tokens);
  const Values output = moe.run(batch);

  Batch picked;
  Values want;
  for (int64_t left = between(1, 30); left > 0; --left) {
    const int64_t token = moe.random.below(tokens);
    const auto append_row = [&](auto& to, const auto& from) {
      const int64_t cols = std::ssize(from) / tokens;
      to.insert(to.end(), from.begin() + token * cols, from.begin() + (token + 1) * cols);
    };
    append_row(picked.input, batch.input);
    append_row(picked.routing.ids, batch.routing.ids);
    append_row(picked.routing.weights, batch.routing.weights);
    append_row(want, output);
  }
  RC_ASSERT_THAT(same_values(moe.run(picked, any_surroundings()), want, desc.shape.hidden));
}

RC_GTEST_PROP(AnyLogits, ChooseDistinctExpertsOfTheLayer, ()) {
  Router router{any_flag() ? ScoreFunction::kSoftmax : ScoreFunction::kSigmoid, any_flag()};
  if (router.score == ScoreFunction::kSigmoid) router.groups = between(1, 8);
  router.groups_kept = between(1, router.groups);
  const int64_t group_size = between(1, 40);
  const int64_t experts = router.groups * group_size;
  const int64_t top_k = between(1, std::min(router.groups_kept * group_size, kMaxTopK));
  const DType dtype = any_float_dtype();
  Random random = any_random();
  std::vector<uint8_t> logits(experts * dtype_bytes(dtype));
  const auto odd_bytes = std::to_array<uint8_t>({0, 0x7F, 0x80, 0xFF, 0x7C});  // Zeros, infinities, NaN and ties.
  const bool odd = any_flag();
  std::ranges::generate(logits, [&] { return odd ? odd_bytes.at(random.below(5)) : random.below(256); });
  std::vector<int32_t> ids(top_k);
  std::vector<float> weights(top_k);
  route(cpu_device(), {router, 1, experts, top_k, logits.data(), dtype, 0, nullptr, ids.data(), weights.data()});
  const std::set<int32_t> chosen(ids.begin(), ids.end());
  RC_ASSERT(std::ssize(chosen) == top_k);
  RC_ASSERT(*chosen.begin() >= 0 && *chosen.rbegin() < experts);
}

RC_GTEST_PROP(AnyTwoViews, AreRefusedIfTheyShareAByte, ()) {
  std::array<int, 256> uses{};
  const int64_t usual_stride = between(8, 20);
  const auto any_view = [&] {
    const int64_t first = between(0, 100);
    const int64_t rows = between(1, 5);
    const int64_t cols = between(1, 8);
    const int64_t stride = between(0, 3) < 3 ? usual_stride : between(8, 20);
    for (int64_t at = 0; at < rows * cols; ++at) ++uses.at(first + at / cols * stride + at % cols);
    return Operand("view", &uses.at(first), sizeof(int), rows, cols, stride);
  };
  const Operand a = any_view();
  const Operand b = any_view();
  RC_PRE(std::ranges::max(uses) == 2);
  RC_ASSERT_THROWS_AS(a.check_apart_from({b}), Error);
}

// UBSan watches the arithmetic on the way to either answer.
RC_GTEST_PROP(AnySizes, AreRefusedOrGetRoomForEveryWeight, ()) {
  const Format format = any_format();
  const auto size = [](int64_t step, int64_t limit) {
    return between(0, 9) == 9 ? any_integer() : one_of(std::array{step, between(1, limit / step) * step, limit});
  };
  const MoeShape shape{size(1, kMaxExperts), size(1, kMaxTopK), size(32, kMaxDimension), size(32, kMaxDimension)};
  const int64_t tokens = size(1, kMaxTokens);
  try {
    const MoePlan plan(cpu_device(), {format, any_float_dtype(), shape});
    RC_ASSERT(plan.packed_bytes() > 3 * shape.experts * code_bytes(format, shape.hidden) * shape.intermediate);
    RC_ASSERT(plan.workspace_bytes(tokens) >= plan.workspace_bytes(tokens / 2));
  } catch (const Error& error) {
    RC_ASSERT(error.status() == Status::kInvalidArgument);
  }
}

}  // namespace
}  // namespace blockscale::test
