// What defines a mixture-of-experts layer, apart from its weights.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "formats/activation.h"
#include "formats/input_quant.h"

namespace blockscale {

// How a router turns logits into the scores that weigh the experts.
enum class ScoreFunction : uint8_t { kSoftmax, kSigmoid };

struct Router {
  ScoreFunction score = ScoreFunction::kSoftmax;
  bool renormalize = false;  // The chosen experts' scores are divided by their sum.
  int64_t groups = 1;        // Experts are chosen only from the best `groups_kept` of this many equal groups.
  int64_t groups_kept = 1;
  float scaling = 1;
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

  // The same layer for activations of another type.
  constexpr MoeDesc with_input(DType type, InputQuant quant = InputQuant::kAsGiven) const {
    MoeDesc desc = *this;
    desc.dtype = type;
    desc.input_quant = quant;
    return desc;
  }
};

}  // namespace blockscale
