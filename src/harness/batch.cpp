#include "harness/batch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/parallel.h"
#include "base/random.h"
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

std::vector<float> router_logits(const Layer& layer, const HiddenStates& states) {
  const int64_t experts = layer.desc.shape.experts;
  std::vector<float> logits(states.tokens * experts);
  parallel_for(states.tokens, [&](int64_t token, int) {
    std::vector<float> state(states.hidden);
    for (int64_t col = 0; col < states.hidden; ++col) state[col] = states.at(token, col);
    for (int64_t expert = 0; expert < experts; ++expert) {
      const float bias = layer.router_bias.empty() ? 0 : layer.router_bias[expert];
      logits[token * experts + expert] = dot(state, &layer.router_weight[expert * states.hidden]) + bias;
    }
  });
  return logits;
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

Routing apply_router(const Layer& layer, const HiddenStates& states) {
  const int64_t slots = states.tokens * layer.desc.shape.top_k;
  Routing routing{layer.desc.shape.top_k, std::vector<int32_t>(slots, 0), std::vector<float>(slots, 1)};
  if (layer.router_weight.empty()) return routing;
  const std::vector<float> logits = router_logits(layer, states);
  route(cpu_device(), {.router = layer.router,
                       .tokens = states.tokens,
                       .experts = layer.desc.shape.experts,
                       .top_k = layer.desc.shape.top_k,
                       .logits = logits.data(),
                       .choice_bias = layer.choice_bias.empty() ? nullptr : layer.choice_bias.data(),
                       .topk_ids = routing.ids.data(),
                       .topk_weights = routing.weights.data()});
  return routing;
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
