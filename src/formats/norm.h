// What a norm computes, and its float32 steps, which every back end takes in this order.
#pragma once

#include <cstdint>

#include "formats/dtype.h"

namespace blockscale {

// The values are the C API's.
enum class NormKind : int32_t { kRms, kLayer, kNone };

struct Norm {
  NormKind kind = NormKind::kRms;
  bool zero_centered_gamma = false;
  bool f32_intermediate = false;  // Otherwise y is rounded to the input's type before it is quantized.
  float epsilon = 1e-5F;

  // Added to gamma. Adding -0 changes nothing, not even the sign of a zero.
  constexpr float gamma_offset() const { return zero_centered_gamma ? 1.0F : -0.0F; }
};

inline constexpr float kNoBeta = -0.0F;

// RMSNorm has a mean of 0 and kNoBeta. No step may be fused with the next.
constexpr float normalized(float x, float mean, float rsigma, float gamma, float beta) {
  return (x - mean) * rsigma * gamma + beta;
}

}  // namespace blockscale
