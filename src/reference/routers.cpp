#include "reference/routers.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace blockscale::reference {
namespace {

using Ids = std::vector<int64_t>;

Ids consecutive(int64_t first, int64_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

// The `count` best of `ids`, best first.
Ids best(Ids ids, std::span<const double> scores, int64_t count) {
  std::ranges::sort(ids);
  std::ranges::stable_sort(ids, [&](int64_t a, int64_t b) {
    return std::isnan(scores[b]) ? !std::isnan(scores[a]) : scores[a] > scores[b];
  });
  ids.resize(std::min(count, std::ssize(ids)));
  return ids;
}

double sum_at(std::span<const double> values, const Ids& ids) {
  double sum = 0;
  for (const int64_t id : ids) sum += values[id];
  return sum;
}

void append(Routing& routing, const Ids& chosen, std::span<const double> scores, double factor) {
  for (const int64_t id : chosen) {
    routing.ids.push_back(id);
    routing.weights.push_back(scores[id] * factor);
  }
}

void route_softmax(const Router& router, int64_t top_k, std::span<const double> logits, Routing& routing) {
  const Ids all = consecutive(0, std::ssize(logits));
  const Ids chosen = best(all, logits, top_k);
  std::vector<double> scores;
  for (const double logit : logits) scores.push_back(std::exp(logit - logits[chosen[0]]));
  append(routing, chosen, scores, router.scaling / sum_at(scores, router.renormalize ? chosen : all));
}

void route_grouped_sigmoid(const Router& router, int64_t top_k, std::span<const double> logits,
                           std::span<const float> choice_bias, Routing& routing) {
  std::vector<double> scores;
  std::vector<double> choices;
  for (size_t id = 0; id < logits.size(); ++id) {
    scores.push_back(1 / (1 + std::exp(-logits[id])));
    choices.push_back(scores[id] + (choice_bias.empty() ? 0 : choice_bias[id]));
  }
  const int64_t size = std::ssize(logits) / router.groups;
  std::vector<double> group_scores;
  for (int64_t group = 0; group < router.groups; ++group) {
    group_scores.push_back(sum_at(choices, best(consecutive(group * size, size), choices, 2)));
  }
  Ids candidates;
  for (const int64_t group : best(consecutive(0, router.groups), group_scores, router.groups_kept)) {
    for (const int64_t id : consecutive(group * size, size)) candidates.push_back(id);
  }
  const Ids chosen = best(candidates, choices, top_k);
  append(routing, chosen, scores, router.scaling / (router.renormalize ? sum_at(scores, chosen) + 1e-20 : 1));
}

}  // namespace

Routing route(const Router& router, int64_t experts, int64_t top_k, std::span<const double> logits,
              std::span<const float> choice_bias) {
  Routing routing;
  for (size_t first = 0; first < logits.size(); first += experts) {
    const auto token = logits.subspan(first, experts);
    if (router.score == ScoreFunction::kSigmoid) {
      route_grouped_sigmoid(router, top_k, token, choice_bias, routing);
    } else {
      route_softmax(router, top_k, token, routing);
    }
    if (std::ranges::any_of(token, [](double logit) { return std::isnan(logit); })) {
      std::ranges::fill(std::span(routing.weights).last(top_k), std::numeric_limits<double>::quiet_NaN());
    }
  }
  return routing;
}

}  // namespace blockscale::reference
