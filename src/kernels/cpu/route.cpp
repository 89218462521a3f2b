// The routers on any CPU: a partial sort of each token's experts.
#include <algorithm>
#include <array>
#include <span>

#include "base/limits.h"
#include "base/parallel.h"
#include "formats/ieee_scope.h"
#include "formats/routing.h"
#include "kernels/kernel.h"

namespace blockscale::cpu {
namespace {

// An expert or a group. It has no initialisers, so that a token pays only for the candidates that it has.
struct Candidate {
  Rank rank;
  int32_t id;
};

// Moves the `count` best to the front, best first.
void sort_best(std::span<Candidate> candidates, int64_t count) {
  std::ranges::partial_sort(candidates, candidates.begin() + count,
                            [](Candidate a, Candidate b) { return a.rank != b.rank ? a.rank > b.rank : a.id < b.id; });
}

void drop_groups(const Router& router, std::span<Candidate> experts) {
  const int64_t size = std::ssize(experts) / router.groups;
  std::array<Candidate, kMaxExperts / 2> storage;  // A group has two experts or more.
  const auto groups = std::span(storage).first(router.groups);
  for (int32_t group = 0; group < router.groups; ++group) {
    BestTwo best;
    for (const Candidate& expert : experts.subspan(group * size, size)) best.add(expert.rank);
    groups[group] = {best.rank(router.group_score), group};
  }
  sort_best(groups, router.groups_kept);
  for (const Candidate& group : groups.subspan(router.groups_kept)) {
    for (Candidate& expert : experts.subspan(group.id * size, size)) expert.rank = kNoRank;
  }
}

template <class Logit>
Softmax softmax_of(Logit logit, int64_t experts) {
  Rank largest = kNoRank;
  for (int32_t id = 0; id < experts; ++id) largest = std::max(largest, rank_of(logit(id)));
  double total = 0;
  for (int32_t id = 0; id < experts; ++id) total += std::exp(logit(id) - score_of(largest));
  return {score_of(largest), static_cast<float>(total)};
}

void route_token(const Problem& problem, const RouteCall& call, int64_t token) {
  const Router& router = call.router;
  const auto logit = [&](int32_t id) {
    return load_float(call.logits, problem.dtype, token * call.logits_stride + id);
  };
  std::array<Candidate, kMaxExperts> storage;
  const auto experts = std::span(storage).first(problem.groups);
  const bool by_logit = chooses_by_logit(router, problem.groups, call.choice_bias != nullptr);
  Softmax softmax;
  if (router.score == ScoreFunction::kSoftmax && !by_logit) softmax = softmax_of(logit, problem.groups);
  bool saw_nan = false;
  for (int32_t id = 0; id < problem.groups; ++id) {
    saw_nan |= is_nan(logit(id));
    const float bias = call.choice_bias != nullptr ? call.choice_bias[id] : 0;
    experts[id] = {rank_of(by_logit ? logit(id) : expert_score(router, logit(id), softmax) + bias), id};
  }
  if (drops_groups(router, problem.groups)) drop_groups(router, experts);
  sort_best(experts, problem.top_k);

  if (by_logit) softmax.largest = logit(experts[0].id);
  const auto score = [&](Candidate expert) { return expert_score(router, logit(expert.id), softmax); };
  double total = 0;
  for (const Candidate& expert : by_logit && !router.renormalize ? experts : experts.first(problem.top_k))
    total += score(expert);
  for (int64_t slot = 0; slot < problem.top_k; ++slot) {
    call.topk_ids[token * problem.top_k + slot] = experts[slot].id;
    call.topk_weights[token * problem.top_k + slot] =
        expert_weight(router, score(experts[slot]), by_logit || router.renormalize, static_cast<float>(total), saw_nan);
  }
}

LaunchCode launch(const Problem& problem, const Device& /*device*/, const RouteCall& call) {
  constexpr int64_t kLogitsPerTask = 1 << 13;
  const int64_t tokens_per_task = ceil_div(kLogitsPerTask, problem.groups);
  parallel_for(ceil_div(problem.m, tokens_per_task), [&](int64_t task, int) {
    const IeeeScope ieee;
    const int64_t end = std::min(problem.m, (task + 1) * tokens_per_task);
    for (int64_t token = task * tokens_per_task; token < end; ++token) route_token(problem, call, token);
  });
  return 0;
}

}  // namespace

std::span<const Kernel> route_kernels() {
  static constexpr std::array kKernels{Kernel{.name = "cpu_route", .needs = kAnyFloat, .route = launch}};
  return kKernels;
}

}  // namespace blockscale::cpu
