#include "harness/batch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/parallel.h"
#include "base/random.h"
#include "formats/routing.h"
#include "ops/route.h"

namespace blockscale {
namespace {

Routing draw_routing(const MoeShape& shape, int64_t tokens, Skew skew, Random& random) {
  std::vector<int32_t> by_rank(shape.experts);
  std::iota(by_rank.begin(), by_rank.end(), 0);
  std::vector<float> cumulative(shape.experts);
  float total = 0;
  for (int64_t rank = 0; rank < shape.experts; ++rank) {
    std::swap(by_rank[rank], by_rank[rank + random.below(shape.experts - rank)]);
    total += skew == Skew::kZipf ? 1 / static_cast<float>(rank + 1) : 1;
    cumulative[rank] = total;
  }
  const auto draw_expert = [&] {
    return by_rank[std::ranges::lower_bound(cumulative, random.uniform() * total) - cumulative.begin()];
  };

  Routing routing{shape.top_k};
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t choice = 0; choice < shape.top_k; ++choice) {
      int32_t id = skew == Skew::kHot && choice == 0 ? by_rank[0] : draw_expert();
      while (std::find(routing.ids.end() - choice, routing.ids.end(), id) != routing.ids.end()) id = draw_expert();
      routing.ids.push_back(id);
      routing.weights.push_back((0.5F + random.uniform()) / static_cast<float>(shape.top_k));
    }
  }
  return routing;
}

// The length is a multiple of a format's block, and so of the lanes.
float dot(std::span<const float> a, const float* b) {
  std::array<float, 16> lanes{};
  for (size_t i = 0; i < a.size(); i += lanes.size()) {
    for (size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane] += a[i + lane] * b[i + lane];
  }
  return std::accumulate(lanes.begin(), lanes.end(), 0.0F);
}

// [tokens, rows of the weight]
std::vector<float> logits_of(std::span<const float> weight, const HiddenStates& states) {
  const int64_t rows = std::ssize(weight) / states.hidden;
  std::vector<float> logits(states.tokens * rows);
  parallel_for(states.tokens, [&](int64_t token, int) {
    std::vector<float> state(states.hidden);
    for (int64_t col = 0; col < states.hidden; ++col) state[col] = states.at(token, col);
    for (int64_t row = 0; row < rows; ++row) logits[token * rows + row] = dot(state, &weight[row * states.hidden]);
  });
  return logits;
}

std::vector<float> router_logits(const LayerRouter& router, const HiddenStates& states) {
  std::vector<float> logits = logits_of(router.weight, states);
  for (size_t at = 0; at < logits.size(); ++at) {
    if (!router.bias.empty()) logits[at] += router.bias[at % router.bias.size()];
    if (router.logit_cap != 0) logits[at] = router.logit_cap * std::tanh(logits[at] / router.logit_cap);
  }
  return logits;
}

void look_up(const LayerRouter& router, std::span<const float> logits, int64_t token_id, std::span<int32_t> ids,
             std::span<float> weights) {
  std::copy_n(&router.token_experts[token_id * std::ssize(ids)], ids.size(), ids.begin());
  std::ranges::transform(ids, weights.begin(), [&](int32_t id) { return expert_score(router.choice, logits[id], {}); });
  const float total = std::accumulate(weights.begin(), weights.end(), 0.0F);
  for (float& weight : weights) weight = expert_weight(router.choice, weight, router.choice.renormalize, total, false);
}

}  // namespace

HiddenStates::HiddenStates(DType type, int64_t rows, int64_t cols)
    : dtype(type), tokens(rows), hidden(cols), values(cpu_device(), rows * cols * dtype_bytes(type)) {}

HiddenStates seeded_states(DType dtype, int64_t tokens, int64_t hidden) {
  HiddenStates states(dtype, tokens, hidden);
  parallel_for(tokens, [&](int64_t token, int) {
    Random random(hidden, token);
    for (int64_t col = 0; col < hidden; ++col) {
      store_float(states.values.data(), dtype, token * hidden + col, random.bell());
    }
  });
  return states;
}

Routing seeded_routing(const MoeShape& shape, int64_t tokens, Skew skew, uint64_t seed) {
  const auto experts = static_cast<double>(shape.experts);
  const double idle_share = std::pow(1 - static_cast<double>(shape.top_k) / experts, tokens);
  const int64_t expected = std::lround(experts * (1 - idle_share));
  Random random(seed, tokens);
  while (true) {
    Routing routing = draw_routing(shape, tokens, skew, random);
    if (skew != Skew::kUniform || experts_in_use({&routing, 1}, shape.experts) == expected) return routing;
  }
}

Routing apply_router(const Layer& layer, const HiddenStates& states, std::span<const int64_t> token_ids) {
  const int64_t experts = layer.desc.shape.experts;
  const int64_t top_k = layer.desc.shape.top_k;
  Routing routing{top_k, std::vector<int32_t>(states.tokens * top_k, 0), std::vector<float>(states.tokens * top_k, 1)};
  if (!layer.router) return routing;
  const LayerRouter& router = *layer.router;
  const std::vector<float> logits = router_logits(router, states);
  if (!router.token_experts.empty()) {
    for (int64_t token = 0; token < states.tokens; ++token) {
      look_up(router, std::span(logits).subspan(token * experts, experts), token_ids[token],
              std::span(routing.ids).subspan(token * top_k, top_k),
              std::span(routing.weights).subspan(token * top_k, top_k));
    }
    return routing;
  }
  route(cpu_device(), {.router = router.choice,
                       .tokens = states.tokens,
                       .experts = experts,
                       .top_k = top_k,
                       .logits = logits.data(),
                       .choice_bias = router.choice_bias.empty() ? nullptr : router.choice_bias.data(),
                       .topk_ids = routing.ids.data(),
                       .topk_weights = routing.weights.data()});
  return routing;
}

std::vector<float> shared_weights_of(const Layer& layer, const HiddenStates& states) {
  std::vector<float> weights = logits_of(layer.shared_gate, states);
  for (float& weight : weights) weight = 1 / (1 + std::exp(-weight));
  return weights;
}

int64_t experts_in_use(std::span<const Routing> routings, int64_t experts) {
  std::vector<bool> used(experts);
  for (const Routing& routing : routings) {
    for (const int32_t id : routing.ids) {
      if (id >= 0) used[id] = true;
    }
  }
  return std::count(used.begin(), used.end(), true);
}

}  // namespace blockscale
