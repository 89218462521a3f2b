#include "ops/route.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "base/limits.h"
#include "reference/routers.h"
#include "support/kernel_cases.h"
#include "support/streams.h"
#include "support/tensor.h"

namespace blockscale::test {
namespace {

using enum ScoreFunction;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Layer {
  Router router;
  int64_t experts;
  int64_t top_k;
};

// One call, on guarded and poisoned memory.
struct RouteTrial {
  RouteTrial(const Device& on, DType dtype, const Layer& layer, const Values& values, const Values& choice_bias)
      : device(on),
        tokens(std::ssize(values) / layer.experts),
        logits(on, dtype, tokens, layer.experts, Poison::kNan, {.gap = 3, .offset = 1}),
        bias(on, DType::kF32, 1, std::ssize(choice_bias)),
        ids(on, tokens * layer.top_k * 4),
        weights(on, DType::kF32, tokens, layer.top_k),
        args{.router = layer.router,
             .tokens = tokens,
             .experts = layer.experts,
             .top_k = layer.top_k,
             .logits = logits.data(),
             .logits_dtype = dtype,
             .logits_stride = logits.stride(),
             .choice_bias = choice_bias.empty() ? nullptr : bias.as<float>(),
             .topk_ids = reinterpret_cast<int32_t*>(ids.data()),
             .topk_weights = weights.as<float>()} {
    logits.write(values);
    bias.write(choice_bias);
  }

  void expect_the_reference() const {
    const Values choice_bias = bias.read("the bias");
    const reference::Routing want = reference::route(args.router, args.experts, args.top_k, logits.read("the logits"),
                                                     std::vector<float>(choice_bias.begin(), choice_bias.end()));
    std::vector<int32_t> got_ids(want.ids.size());
    copy_bytes(device, got_ids.data(), ids.data(), ids.bytes());
    ids.expect_guards_intact("topk_ids");
    const Values got_weights = weights.read("topk_weights");
    for (size_t slot = 0; slot < got_ids.size(); ++slot) {
      const double weight = want.weights[slot];
      const bool close =
          std::isnan(weight) ? std::isnan(got_weights[slot]) : std::abs(got_weights[slot] - weight) <= 1e-5 * weight;
      ASSERT_TRUE(got_ids[slot] == want.ids[slot] && close)
          << "token " << slot / args.top_k << ", slot " << slot % args.top_k << " is expert " << got_ids[slot] << " at "
          << got_weights[slot] << ", not " << want.ids[slot] << " at " << weight;
    }
  }

  Device device;
  int64_t tokens;
  Tensor logits;
  Tensor bias;
  GuardedScratch ids;
  Tensor weights;
  RouteArgs args;
};

std::vector<Layer> layers() {
  std::vector<Layer> all{{{kSigmoid, true, 8, 4, 2.5}, 256, 8},  // DeepSeek-V3
                         {{kSigmoid, false, 3, 2, 1}, 21, 14},   // Every expert of the kept groups.
                         {{kSigmoid, true, 37, 5, 1}, 111, 6},
                         {{kSigmoid, true, 40, 9, 1}, 40, 7},  // Groups of one.
                         {{kSigmoid, true, 2, 1, 1}, kMaxExperts, kMaxTopK},
                         {{kSigmoid, true, kMaxExperts / 2, 40, 1}, kMaxExperts, kMaxTopK}};
  for (const Router router :
       {Router{kSoftmax}, Router{kSoftmax, true}, Router{.renormalize = true, .scaling = 3}, Router{kSigmoid}}) {
    for (const auto& [experts, top_k] :
         {std::pair{1, 1}, {8, 2}, {31, 31}, {33, 33}, {64, 64}, {128, 4}, {257, 32}, {3073, 5}, {8192, 64}}) {
      all.push_back({router, experts, top_k});
    }
  }
  return all;
}

class Route : public KernelTest {
 protected:
  // Coarse, so that two scores either tie or differ by more than FP32 rounds. No logit is another's negative: those
  // sigmoids sum to 1, and groups would tie in all but their rounding.
  Values logits(int64_t count) {
    Values values(count);
    for (double& value : values) value = (4 * random.between(-63, 63) + 1) / 64.0;
    return values;
  }
  Values bias(const Layer& layer) {
    Values values(layer.router.score == kSigmoid ? layer.experts : 0);
    for (double& value : values) value = random.between(-64, 8) / 64.0;
    return values;
  }

  void check(const Layer& layer, const Values& values, const Values& choice_bias) const {
    SCOPED_TRACE(fmt::format("router {}, {} experts in {} groups, top {}", static_cast<int>(layer.router.score),
                             layer.experts, layer.router.groups, layer.top_k));
    const RouteTrial trial(device(), dtype(), layer, values, choice_bias);
    route(device(), trial.args);
    trial.expect_the_reference();
  }

  Random random{7};
};

TEST_P(Route, MatchesTheReference) {
  for (const Layer& layer : layers())
    check(layer, logits((layer.experts > 1000 ? 5 : 37) * layer.experts), bias(layer));
}

TEST_P(Route, GivesDistinctValidIdsForAnyLogits) {
  const Values odd{kNan, -kNan, kInfinity, -kInfinity, 0.0, -0.0, 1.0};
  for (const Layer& layer : layers()) {
    Values values;
    for (const double value : odd) values.insert(values.end(), layer.experts, value);
    for (const int lowest : {0, 2, 3, 4}) {
      for (int64_t id = 0; id < layer.experts; ++id) values.push_back(odd[random.between(lowest, 6)]);
    }
    values.insert(values.end(), layer.experts - 1, 1.0);
    values.push_back(kNan);
    check(layer, values, {});
  }
}

TEST_P(Route, TakesEachChoiceWithEveryOther) {
  for (const ScoreFunction score : kScoreFunctions) {
    for (const GroupScore group_score : kGroupScores) {
      for (const int choices : {0, 1, 2, 3, 4, 5, 6, 7}) {
        const int64_t groups = choices & 1 ? 8 : 1;
        const Layer layer{{score, (choices & 2) != 0, groups, ceil_div(groups, 3), 1.5, group_score}, 72, 6};
        Values choice_bias(choices & 4 ? layer.experts : 0);
        for (double& value : choice_bias) value = random.between(-64, 8) / 1024.0;
        check(layer, logits(9 * layer.experts), choice_bias);
      }
    }
  }
}

TEST_P(Route, SoftmaxDoesNotOverflow) { check({{kSoftmax}, 4, 2}, {-4096, 4096, 4096, 0}, {}); }

TEST_P(Route, TakesMoreTokensThanOneGridDimension) { check({{kSoftmax, true}, 2, 1}, logits(2 * (4 * 65536 + 1)), {}); }

TEST_P(Route, ZeroTokensNeedNoMemory) {
  EXPECT_NO_THROW(route(device(), {.experts = 8, .top_k = 2, .logits_dtype = dtype()}));
}

std::vector<KernelCase> route_cases() {
  std::vector<KernelCase> cases;
  for (const bool gpu : {false, true}) {
    for (const DType dtype : {DType::kBf16, DType::kF16, DType::kF32}) cases.push_back({.gpu = gpu, .dtype = dtype});
  }
  return cases;
}

INSTANTIATE_TEST_SUITE_P(Devices, Route, testing::ValuesIn(route_cases()), [](const auto& test) {
  return fmt::format("{}_{}", test.param.gpu ? "Gpu" : "Cpu", name_of(test.param.dtype));
});

TEST(RouteOnGpu, ReplaysFromAGraphWithOtherLogits) {
  SKIP_WITHOUT_GPU();
  RouteTrial trial(cuda_device(0), DType::kBf16, {{kSoftmax}, 4, 2}, {1, 2, 3, 4}, {});
  const Stream stream;
  trial.args.stream = stream.get();
  const Graph graph(stream, [&] { route(trial.device, trial.args); });
  trial.logits.write(Values{4, 1, 3, 2});
  graph.replay(stream);
  stream.synchronize();
  trial.expect_the_reference();
}

TEST(RouteChecks, NameWhatIsWrong) {
  const RouteTrial trial(cpu_device(), DType::kF32, {{kSigmoid, true, 4, 2}, 8, 2}, Values(16), Values(8));
  const auto with = [&](auto change) {
    RouteArgs args = trial.args;
    change(args);
    route(trial.device, args);
  };
  using A = RouteArgs&;
  EXPECT_REFUSED(with([](A a) { a.tokens = kMaxTokens + 1; }), "tokens is 16777217", "16777216");
  EXPECT_REFUSED(with([](A a) { a.experts = kMaxExperts + 1; }), "experts is 8193", "8192");
  EXPECT_REFUSED(with([](A a) { a.top_k = kMaxTopK + 1; }), "top_k is 65", "64");
  EXPECT_REFUSED(with([](A a) { a.top_k = 0; }), "top_k is 0");
  EXPECT_REFUSED(with([](A a) { a.top_k = 9; }), "top_k is 9", "8 experts");
  EXPECT_REFUSED(with([](A a) { a.top_k = 5; }), "top_k is 5", "4 experts");
  EXPECT_REFUSED(with([](A a) { a.router.groups = 3; }), "groups is 3", "8 experts");
  EXPECT_REFUSED(with([](A a) { a.router.groups = 0; }), "groups is 0");
  EXPECT_REFUSED(with([](A a) { a.router.groups_kept = 5; }), "groups_kept is 5");
  EXPECT_REFUSED(with([](A a) { a.router.scaling = kNan; }), "scaling");
  EXPECT_REFUSED(preset_router({}), "router is 0");
  EXPECT_REFUSED(with([](A a) { a.router.score = {}; }), "score is 0");
  EXPECT_REFUSED(with([](A a) { a.router.group_score = GroupScore{2}; }), "group_score is 2");
  EXPECT_REFUSED(with([](A a) { a.logits_dtype = DType::kI32; }), "logits_dtype");
  EXPECT_REFUSED(with([](A a) { a.logits_stride = 7; }), "logits", "stride of 7");
  EXPECT_REFUSED(with([](A a) { a.logits_stride = int64_t{1} << 35; }), "logits", "past the limit");
  EXPECT_REFUSED(with([](A a) { a.topk_ids = nullptr; }), "topk_ids is null");
  EXPECT_REFUSED(with([](A a) { a.logits = a.topk_weights; }), "overlaps logits");
  EXPECT_TRUE(trial.weights.is_unchanged());
}

}  // namespace
}  // namespace blockscale::test
