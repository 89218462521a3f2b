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

std::vector<double> scores_of(ScoreFunction function, std::span<const double> logits) {
  const double largest = logits[best(consecutive(0, std::ssize(logits)), logits, 1)[0]];
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - largest);
  std::vector<double> scores;
  for (const double logit : logits) {
    switch (function) {
      case ScoreFunction::kSoftmax: scores.push_back(std::exp(logit - largest) / total); break;
      case ScoreFunction::kSigmoid: scores.push_back(1 / (1 + std::exp(-logit))); break;
      case ScoreFunction::kSqrtSoftplus:
        scores.push_back(std::sqrt(std::max(logit, 0.0) + std::log1p(std::exp(-std::abs(logit)))));
    }
  }
  return scores;
}

Ids experts_of_kept_groups(const Router& router, std::span<const double> choices) {
  const int64_t size = std::ssize(choices) / router.groups;
  const int64_t counted = router.group_score == GroupScore::kBest ? 1 : 2;
  std::vector<double> group_scores;
  for (int64_t group = 0; group < router.groups; ++group) {
    group_scores.push_back(sum_at(choices, best(consecutive(group * size, size), choices, counted)));
  }
  Ids experts;
  for (const int64_t group : best(consecutive(0, router.groups), group_scores, router.groups_kept)) {
    for (const int64_t id : consecutive(group * size, size)) experts.push_back(id);
  }
  return experts;
}

void route_token(const Router& router, int64_t top_k, std::span<const double> logits,
                 std::span<const float> choice_bias, Routing& routing) {
  const std::vector<double> scores = scores_of(router.score, logits);
  std::vector<double> choices = scores;
  for (size_t id = 0; id < choice_bias.size(); ++id) choices[id] += choice_bias[id];
  // A plain softmax's scores may underflow or be NaN where its logits still have an order.
  const bool drops_groups = router.groups_kept < router.groups && router.groups < std::ssize(logits);
  if (router.score == ScoreFunction::kSoftmax && choice_bias.empty() && !drops_groups) {
    choices.assign(logits.begin(), logits.end());
  }
  const Ids chosen = best(experts_of_kept_groups(router, choices), choices, top_k);
  append(routing, chosen, scores, router.scaling / (router.renormalize ? sum_at(scores, chosen) + 1e-20 : 1));
}

}  // namespace

Routing route(const Router& router, int64_t experts, int64_t top_k, std::span<const double> logits,
              std::span<const float> choice_bias) {
  Routing routing;
  for (size_t first = 0; first < logits.size(); first += experts) {
    const auto token = logits.subspan(first, experts);
    route_token(router, top_k, token, choice_bias, routing);
    if (std::ranges::any_of(token, [](double logit) { return std::isnan(logit); })) {
      std::ranges::fill(std::span(routing.weights).last(top_k), std::numeric_limits<double>::quiet_NaN());
    }
  }
  return routing;
}

}  // namespace blockscale::reference
