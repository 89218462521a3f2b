// The routers on any GPU.
//
// A warp takes a token. It keeps the experts' ranks in shared memory, and picks the best that is left top_k times,
// each with two warp reductions. Lane l alone writes the ranks of ids l, l + 32, ..., so picks need no barrier.
#include <algorithm>
#include <array>

#include "base/limits.h"
#include "formats/routing.h"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/kernel.h"

namespace blockscale::cuda {
namespace {

constexpr int kLanes = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;
constexpr int kMaxWarps = 4;
constexpr int kBatch = 8;  // Loads that a lane has in flight, so that 256 experts wait for memory once.
constexpr int kSlotsPerLane = kMaxTopK / kLanes;

// What every GPU grants without being asked. It holds one token at the limit: groups that drop have two experts or
// more.
constexpr int64_t kMaxSmemBytes = 48 << 10;
static_assert((kMaxExperts + kMaxExperts / 2) * sizeof(Rank) <= kMaxSmemBytes);

struct RouteParams {
  int64_t tokens;
  int experts;
  int top_k;
  RouteCall call;
};

constexpr int64_t ranks_per_token(const Router& router, int64_t experts) {
  return experts + (drops_groups(router, experts) ? router.groups : 0);
}

__device__ int lane() { return static_cast<int>(threadIdx.x % kLanes); }

__device__ float warp_sum(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

template <class Logit>
__device__ Softmax softmax_of(Logit logit, int experts) {
  Rank rank = kNoRank;
  for (int id = lane(); id < experts; id += kLanes) rank = max(rank, rank_of(logit(id)));
  const float largest = score_of(__reduce_max_sync(kWholeWarp, rank));
  float total = 0;
  for (int id = lane(); id < experts; id += kLanes) total += std::exp(logit(id) - largest);
  return {largest, warp_sum(total)};
}

// Ranks each expert by choice(its logit, its bias). Returns whether any logit is NaN.
template <class Logit, class Choice>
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

__device__ void drop_groups(const Router& router, int experts, Rank* ranks) {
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
  for (int kept = 0; kept < router.groups_kept; ++kept) take_best(group_ranks, groups);
  __syncwarp();
  for (int id = lane(); id < experts; id += kLanes) {
    if (group_ranks[id / size] != kNoRank) ranks[id] = kNoRank;
  }
}

template <DType kDType>
__global__ void __launch_bounds__(kLanes* kMaxWarps) route(const __grid_constant__ RouteParams params) {
  extern __shared__ Rank shared_ranks[];
  const RouteCall& call = params.call;
  const Router& router = call.router;
  const int experts = params.experts;
  const int top_k = params.top_k;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int64_t token = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kLanes;
  if (token >= params.tokens) return;
  Rank* ranks = shared_ranks + threadIdx.x / kLanes * ranks_per_token(router, experts);
  const auto logit = [&](int id) { return load_float(call.logits, kDType, token * call.logits_stride + id); };

  const bool by_logit = chooses_by_logit(router, experts, call.choice_bias != nullptr);
  Softmax softmax;
  if (router.score == ScoreFunction::kSoftmax && !by_logit) softmax = softmax_of(logit, experts);
  const bool saw_nan = rank_experts(call, logit, experts, ranks, [&](float own, float bias) {
    return by_logit ? own : expert_score(router, own, softmax) + bias;
  });
  if (drops_groups(router, experts)) drop_groups(router, experts, ranks);

  std::array<int, kSlotsPerLane> ids{};  // Slot s is ids[s / 32] of lane s % 32.
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    for (int slot = i * kLanes; slot < min(top_k, (i + 1) * kLanes); ++slot) {
      const int id = take_best(ranks, experts);
      if (slot % kLanes == lane()) ids[i] = id;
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
  total = warp_sum(total);
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    if (const int slot = i * kLanes + lane(); slot < top_k) {
      call.topk_ids[token * top_k + slot] = ids[i];
      call.topk_weights[token * top_k + slot] =
          expert_weight(router, scores[i], by_logit || router.renormalize, total, saw_nan);
    }
  }
}

LaunchCode launch(const Problem& problem, const Device& device, const RouteCall& call) {
  const int64_t token_bytes = ranks_per_token(call.router, problem.groups) * int64_t{sizeof(Rank)};
  const int warps = std::min(kMaxWarps, static_cast<int>(kMaxSmemBytes / token_bytes));
  const Grid grid{ceil_div(problem.m, warps), warps * kLanes, warps * token_bytes};
  const auto kernel = with_float_dtype(problem.dtype, [](auto dtype) { return &route<dtype()>; });
  return launch_chained(kernel, grid, device, call.stream,
                        {problem.m, static_cast<int>(problem.groups), static_cast<int>(problem.top_k), call});
}

}  // namespace

std::span<const Kernel> route_kernels() {
  static constexpr std::array kKernels{Kernel{.name = "cuda_route", .needs = kAnyFloat, .route = launch}};
  return kKernels;
}

}  // namespace blockscale::cuda
