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

// A group's two best ranks.
struct BestTwo {
  Rank first = kNoRank;
  Rank second = kNoRank;

  constexpr void add(Rank rank) {
    second = std::max(second, std::min(first, rank));
    first = std::max(first, rank);
  }
  constexpr Rank rank(GroupScore by) const {
    return by == GroupScore::kBest ? first : rank_of(score_of(first) + score_of(second));
  }
};

// Groups of one drop nothing that could have been chosen, since at least top_k of them are kept.
constexpr bool drops_groups(const Router& router, int64_t experts) {
  return router.groups_kept < router.groups && router.groups < experts;
}

// A softmax keeps the order of the logits. So unless scores are added to a bias or to each other, the logits can stand
// for them, and only the chosen experts' scores are needed.
constexpr bool chooses_by_logit(const Router& router, int64_t experts, bool has_choice_bias) {
  return router.score == ScoreFunction::kSoftmax && !has_choice_bias && !drops_groups(router, experts);
}

// What a token's softmax subtracts from each logit, and divides each exponential by.
struct Softmax {
  float largest = 0;
  float total = 1;
};

BLOCKSCALE_HOST_DEVICE inline float expert_score(const Router& router, float logit, const Softmax& softmax) {
  switch (router.score) {
    case ScoreFunction::kSoftmax: return std::exp(logit - softmax.largest) / softmax.total;
    case ScoreFunction::kSigmoid: return 1 / (1 + std::exp(-logit));
    case ScoreFunction::kSqrtSoftplus: return std::sqrt(logit > 20 ? logit : std::log1p(std::exp(logit)));
  }
  __builtin_unreachable();
}

// `total` is what the score is divided by, if `divides`. A NaN logit ranks last, so it would vanish if it did not spoil
// the weights.
constexpr float expert_weight(const Router& router, float score, bool divides, float total, bool saw_nan) {
  if (saw_nan) return float_from_bits(kFloatNanBits);
  return (divides ? score / (total + 1e-20F) : score) * router.scaling;
}

}  // namespace blockscale
