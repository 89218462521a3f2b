// A warp routes a token. It keeps the experts' ranks in shared memory, and picks the best that is left top_k times,
// each with two warp reductions. Lane l alone writes the ranks of ids l, l + 32, ..., so picks need no barrier.
#pragma once

#include <array>

#include "formats/routing.h"
#include "kernels/calls.h"
#include "kernels/cuda/common/reduce.cuh"

namespace blockscale::cuda::routing {

inline constexpr int kLanes = 32;

constexpr int64_t ranks_per_token(const Router& router, int64_t experts) {
  return experts + (drops_groups(router, experts) ? router.groups : 0);
}

__device__ inline int lane() { return static_cast<int>(threadIdx.x % kLanes); }

__device__ inline float lane_sum_down(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value += exchange(value, step);
  return value;
}

template <class Logit>
__device__ Softmax softmax_of(Logit logit, int experts) {
  Rank rank = kNoRank;
  for (int id = lane(); id < experts; id += kLanes) rank = max(rank, rank_of(logit(id)));
  const float largest = score_of(__reduce_max_sync(kWholeWarp, rank));
  float total = 0;
  for (int id = lane(); id < experts; id += kLanes) total += std::exp(logit(id) - largest);
  return {largest, lane_sum_down(total)};
}

// Ranks each expert by choice(its logit, its bias). Returns whether any logit is NaN.
template <int kBatch, class Logit, class Choice>
__device__ bool rank_experts(const RouteCall& call, Logit logit, int experts, Rank* ranks, Choice choice) {
  bool saw_nan = false;
  for (int first = lane(); first < experts; first += kBatch * kLanes) {
    std::array<float, kBatch> logits;
    std::array<float, kBatch> biases;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int id = min(first + i * kLanes, experts - 1);
      logits[i] = logit(id);
      biases[i] = call.choice_bias != nullptr ? call.choice_bias[id] : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int id = first + i * kLanes;
      saw_nan |= is_nan(logits[i]);
      if (id < experts) ranks[id] = rank_of(choice(logits[i], biases[i]));
    }
  }
  return __any_sync(kWholeWarp, saw_nan) != 0;
}

// The lowest id of the highest rank, which then becomes kNoRank. Some rank must be above that.
template <int kBatch>
__device__ int take_best(Rank* ranks, int count) {
  Rank best = kNoRank;
  int best_id = count;
  for (int first = lane(); first < count; first += kBatch * kLanes) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int id = first + i * kLanes;
      const Rank rank = id < count ? ranks[id] : kNoRank;
      if (rank > best) {
        best = rank;
        best_id = id;
      }
    }
  }
  const int winner = __reduce_min_sync(kWholeWarp, best == __reduce_max_sync(kWholeWarp, best) ? best_id : count);
  if (winner == best_id) ranks[winner] = kNoRank;
  return winner;
}

__device__ inline void drop_groups(const Router& router, int experts, Rank* ranks) {
  constexpr int kLanesPerGroup = 4;
  const auto groups = static_cast<int>(router.groups);
  const int size = experts / groups;
  Rank* group_ranks = ranks + experts;
  __syncwarp();
  for (int first = 0; first < groups; first += kLanes / kLanesPerGroup) {
    const int group = first + lane() / kLanesPerGroup;
    const int part = lane() % kLanesPerGroup;
    BestTwo best;
    for (int i = part; group < groups && i < size; i += kLanesPerGroup) best.add(ranks[group * size + i]);
#pragma unroll
    for (int step = 1; step < kLanesPerGroup; step *= 2) {
      const BestTwo other{__shfl_xor_sync(kWholeWarp, best.first, step),
                          __shfl_xor_sync(kWholeWarp, best.second, step)};
      best.add(other.first);
      best.add(other.second);
    }
    if (group < groups && part == 0) group_ranks[group] = best.rank(router.group_score);
  }
  __syncwarp();
  for (int kept = 0; kept < router.groups_kept; ++kept) take_best<1>(group_ranks, groups);
  __syncwarp();
  for (int id = lane(); id < experts; id += kLanes) {
    if (group_ranks[id / size] != kNoRank) ranks[id] = kNoRank;
  }
}

// The lane that holds a slot calls choose(slot, id, weight). It holds at most kSlotsPerLane, and has kBatch loads in
// flight. kRolled keeps the code short. No constant changes a bit of the result.
template <int kSlotsPerLane, int kBatch, bool kRolled = false, class Logit, class Choose>
__device__ __forceinline__ void route_token(const RouteCall& call, int experts, int top_k, Logit logit, Rank* ranks,
                                            Choose choose) {
  const Router& router = call.router;
  const bool by_logit = chooses_by_logit(router, experts, call.choice_bias != nullptr);
  Softmax softmax;
  if (router.score == ScoreFunction::kSoftmax && !by_logit) softmax = softmax_of(logit, experts);
  const bool saw_nan = rank_experts<kBatch>(call, logit, experts, ranks, [&](float own, float bias) {
    return by_logit ? own : expert_score(router, own, softmax) + bias;
  });
  if (drops_groups(router, experts)) drop_groups(router, experts, ranks);

  std::array<int, kSlotsPerLane> ids{};  // Slot s is ids[s / 32] of lane s % 32.
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    const auto fill = [&](int slot) {
      const int id = take_best<kBatch>(ranks, experts);
      if (slot % kLanes == lane()) ids[i] = id;
    };
    if constexpr (kRolled) {
#pragma unroll 1
      for (int slot = i * kLanes; slot < min(top_k, (i + 1) * kLanes); ++slot) fill(slot);
    } else {
      for (int slot = i * kLanes; slot < min(top_k, (i + 1) * kLanes); ++slot) fill(slot);
    }
  }

  if (by_logit) softmax.largest = logit(__shfl_sync(kWholeWarp, ids[0], 0));
  std::array<float, kSlotsPerLane> scores;
  float total = 0;
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    scores[i] = i * kLanes + lane() < top_k ? expert_score(router, logit(ids[i]), softmax) : 0;
    total += scores[i];
  }
  if (by_logit && !router.renormalize) {
    for (int id = lane(); id < experts; id += kLanes) {
      if (ranks[id] != kNoRank) total += std::exp(score_of(ranks[id]) - softmax.largest);
    }
  }
  total = lane_sum_down(total);
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    if (const int slot = i * kLanes + lane(); slot < top_k) {
      choose(slot, ids[i], expert_weight(router, scores[i], by_logit || router.renormalize, total, saw_nan));
    }
  }
}

}  // namespace blockscale::cuda::routing
