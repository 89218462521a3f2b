// What defines a mixture-of-experts layer, apart from its weights.
#pragma once

#include <cstdint>
#include <limits>

namespace blockscale {

// g * sigmoid(alpha * g) * (u + up_offset), where g = min(gate, limit) and u = clamp(up, -limit, limit).
struct Swiglu {
  float alpha = 1;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
};

// The values are the C API's.
enum class RouterKind : int32_t { kSoftmaxTopK = 1, kTopKSoftmax, kGroupedSigmoid };

struct Router {
  RouterKind kind = RouterKind::kTopKSoftmax;
  bool renormalize = false;
  int64_t groups = 1;
  int64_t groups_kept = 1;
  float scaling = 1;
};

struct MoeShape {
  int64_t experts = 0;
  int64_t top_k = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t shared_intermediate = 0;
};

}  // namespace blockscale
