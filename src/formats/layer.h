// What defines a mixture-of-experts layer, apart from its weights.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "formats/activation.h"
#include "formats/input_quant.h"

namespace blockscale {

// How a router turns logits into the scores that weigh the experts. The values of both enums are the C API's.
enum class ScoreFunction : int32_t { kSoftmax = 1, kSigmoid, kSqrtSoftplus };
// What a group of experts is ranked by: the sum of its two best, or its best.
enum class GroupScore : int32_t { kBestTwo, kBest };

inline constexpr std::array kScoreFunctions{ScoreFunction::kSoftmax, ScoreFunction::kSigmoid,
                                            ScoreFunction::kSqrtSoftplus};
inline constexpr std::array kGroupScores{GroupScore::kBestTwo, GroupScore::kBest};

constexpr std::string_view name_of(ScoreFunction score) {
  switch (score) {
    case ScoreFunction::kSoftmax: return "softmax";
    case ScoreFunction::kSigmoid: return "sigmoid";
    case ScoreFunction::kSqrtSoftplus: return "sqrtsoftplus";
  }
  return "unknown";
}

constexpr std::string_view name_of(GroupScore score) { return score == GroupScore::kBest ? "best" : "best_two"; }

struct Router {
  ScoreFunction score = ScoreFunction::kSoftmax;
  bool renormalize = false;  // The chosen experts' scores are divided by their sum.
  int64_t groups = 1;        // Experts are chosen only from the best `groups_kept` of this many equal groups.
  int64_t groups_kept = 1;
  float scaling = 1;
  GroupScore group_score = GroupScore::kBestTwo;

  bool operator==(const Router&) const = default;
};

// The routers that the APIs offer by name. The values are the C API's.
enum class RouterKind : int32_t { kSoftmaxTopK = 1, kTopKSoftmax, kGroupedSigmoid };

struct RouterPreset {
  RouterKind kind;
  std::string_view name;
  Router router;
};

// A softmax over the chosen logits equals a softmax over all of them that is then renormalised.
inline constexpr std::array kRouterPresets{
    RouterPreset{RouterKind::kSoftmaxTopK, "softmax_topk", {}},
    RouterPreset{RouterKind::kTopKSoftmax, "topk_softmax", {.renormalize = true}},
    RouterPreset{RouterKind::kGroupedSigmoid, "grouped_sigmoid", {.score = ScoreFunction::kSigmoid}},
};

struct MoeShape {
  int64_t experts = 0;
  int64_t top_k = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t shared_intermediate = 0;

  bool operator==(const MoeShape&) const = default;
};

// A layer as it is planned. blockscale.h documents the fields.
struct MoeDesc {
  Format format = Format::kNvfp4;
  DType dtype = DType::kBf16;
  MoeShape shape;
  ExpertActivation activation;
  bool has_bias = false;
  InputQuant input_quant = InputQuant::kAsGiven;
  bool batch_invariant = false;
  std::optional<Format> shared_format;  // These two are the routed experts' unless they are given.
  std::optional<float> shared_limit;
  StaticScales static_scales;

  constexpr ExpertActivation shared_activation() const {
    ExpertActivation own = activation;
    own.limit = shared_limit.value_or(own.limit);
    return own;
  }

  // The same layer for activations of another type.
  constexpr MoeDesc with_input(DType type, InputQuant quant = InputQuant::kAsGiven) const {
    MoeDesc desc = *this;
    desc.dtype = type;
    desc.input_quant = quant;
    return desc;
  }

  bool operator==(const MoeDesc&) const = default;
};

}  // namespace blockscale
