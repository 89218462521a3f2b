// The routers' arithmetic, for host and device.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "formats/elements.h"
#include "formats/layer.h"

namespace blockscale {

// A score as an integer of the same order, but a total one: both zeros are equal, and NaN is below -infinity.
using Rank = uint32_t;

inline constexpr Rank kNoRank = 0;  // Below every score: an expert that is taken, or whose group was dropped.
inline constexpr Rank kNanRank = 1;

constexpr Rank rank_of(float score) {
  if (is_nan(score)) return kNanRank;
  const auto magnitude = static_cast<Rank>(magnitude_bits(score));
  return float_bits(score) >> 31 != 0 ? 0x80000000U - magnitude : 0x80000000U + magnitude;
}

// kNanRank gives NaN back.
constexpr float score_of(Rank rank) { return float_from_bits(rank >= 0x80000000U ? rank - 0x80000000U : 0U - rank); }

// DeepSeek scores a group by the sum of its two best.
struct BestTwo {
  Rank first = kNoRank;
  Rank second = kNoRank;

  constexpr void add(Rank rank) {
    second = std::max(second, std::min(first, rank));
    first = std::max(first, rank);
  }
  constexpr Rank sum() const { return rank_of(score_of(first) + score_of(second)); }
};

// Groups of one drop nothing that could have been chosen, since at least top_k of them are kept.
constexpr bool drops_groups(const Router& router, int64_t experts) {
  return router.groups_kept < router.groups && router.groups < experts;
}

// Whether a weight's denominator runs over every expert, and not just the chosen ones.
constexpr bool sums_all_experts(const Router& router) {
  return router.score == ScoreFunction::kSoftmax && !router.renormalize;
}

BLOCKSCALE_HOST_DEVICE inline float sigmoid_score(float logit) { return 1 / (1 + std::exp(-logit)); }

// Experts are chosen by this rank. A softmax keeps the order of the logits, so they stand for it.
BLOCKSCALE_HOST_DEVICE inline Rank choice_rank(const Router& router, float logit, float choice_bias) {
  return rank_of(router.score == ScoreFunction::kSigmoid ? sigmoid_score(logit) + choice_bias : logit);
}

// A weight's numerator. `best_logit` is the first chosen expert's.
BLOCKSCALE_HOST_DEVICE inline float expert_score(const Router& router, float logit, float best_logit) {
  return router.score == ScoreFunction::kSigmoid ? sigmoid_score(logit) : std::exp(logit - best_logit);
}

// `total` is the sum of the scores. A NaN logit ranks last, so it would vanish if it did not spoil the weights.
constexpr float expert_weight(const Router& router, float score, float total, bool saw_nan) {
  if (saw_nan) return float_from_bits(kFloatNanBits);
  if (router.score == ScoreFunction::kSoftmax) return score / total * router.scaling;
  return (router.renormalize ? score / (total + 1e-20F) : score) * router.scaling;
}

}  // namespace blockscale
