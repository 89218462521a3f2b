// Run alone, with --gtest_filter=Threads.*, each of these calls is also the process's first.
#include <latch>
#include <thread>

#include "ops/quantize.h"
#include "ops/route.h"
#include "support/compare.h"
#include "support/guarded_matrix.h"
#include "support/trials.h"

namespace blockscale::test {
namespace {

// Quantizes, dequantizes, routes and runs a layer, each on the result of the step before.
Values use_every_operation() {
  constexpr int64_t kTokens = 9;
  constexpr MoeShape kShape{32, 2, 32, 32};
  const Device cpu = cpu_device();
  SeededMoe moe(cpu, {Format::kMxfp4, DType::kF32, kShape}, Numbers::kTrained);
  const MoeTrial trial(moe, moe.batch(kTokens));
  const GuardedMatrix rounded(cpu, Format::kMxfp4, ScaleLayout::kLinear, kTokens, kShape.hidden);
  quantize(cpu,
           {.output = rounded.output, .recipe = Recipe::kMxFloor, .dtype = DType::kF32, .input = trial.input.data()});
  dequantize(cpu, {.input = rounded.view, .dtype = DType::kF32, .output = trial.input.data()});
  route(cpu, {.tokens = kTokens,
              .experts = kShape.experts,
              .top_k = kShape.top_k,
              .logits = trial.input.data(),
              .topk_ids = trial.ids.as<int32_t>(),
              .topk_weights = trial.factors.as<float>()});
  trial.enqueue();
  return trial.output.read("the output");
}

TEST(Threads, MayCallEveryOperationAtOnce) {
  std::array<Values, 4> results;
  std::latch start(results.size());
  {
    std::vector<std::jthread> threads;
    for (Values& result : results) {
      threads.emplace_back([&] {
        start.arrive_and_wait();
        result = use_every_operation();
      });
    }
  }
  for (const Values& result : results) EXPECT_TRUE(same_values(result, use_every_operation(), 32));
}

}  // namespace
}  // namespace blockscale::test
