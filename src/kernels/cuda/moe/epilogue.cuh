// Arithmetic that GPU back ends share after their MMAs.
#pragma once

#include <cstdint>

#include "formats/layer.h"
#include "kernels/cuda/common/pairs.cuh"

namespace blockscale::cuda {

// The clamps keep a NaN, which fminf and fmaxf would turn into the limit.
template <ActivationFunction kFunction>
__device__ __forceinline__ float apply_gate(const ExpertActivation& activation, float gate, float up) {
  constexpr float kLog2E = 1.44269504F;
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(activation.limit));
  asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(up) : "f"(activation.limit), "f"(-activation.limit));
  float sigmoid = gate * sigmoid_slope<kFunction>(-kLog2E * activation.alpha, gate);
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 0f3F800000; rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  return gate * sigmoid * (up + activation.up_offset);
}

// For a caller that has one value at a time, and so gains nothing by choosing the function earlier.
__device__ __forceinline__ float apply_gate(const ExpertActivation& activation, float gate, float up) {
  return with_activation(activation.function,
                         [&](auto function) { return apply_gate<function()>(activation, gate, up); });
}

}  // namespace blockscale::cuda
