// The routers in plain float64.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "formats/layer.h"

namespace blockscale::reference {

// Both are [tokens, top_k], best first.
struct Routing {
  std::vector<int64_t> ids;
  std::vector<double> weights;
};

// `logits` is [tokens, experts]; `choice_bias` is [experts], or empty. NaN ranks last, and a tie goes to the lower id.
// A token with a NaN logit gets NaN weights.
Routing route(const Router& router, int64_t experts, int64_t top_k, std::span<const double> logits,
              std::span<const float> choice_bias = {});

}  // namespace blockscale::reference
