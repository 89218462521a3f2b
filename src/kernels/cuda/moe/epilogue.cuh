// Arithmetic that GPU back ends share after their MMAs.
#pragma once

#include <cstdint>

#include "formats/layer.h"
#include "kernels/cuda/common/pairs.cuh"

namespace blockscale::cuda {

// The clamps keep a NaN, which fminf and fmaxf would turn into the limit.
__device__ __forceinline__ float apply_swiglu(const Swiglu& swiglu, float gate, float up) {
  constexpr float kLog2E = 1.44269504F;
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(swiglu.limit));
  asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(up) : "f"(swiglu.limit), "f"(-swiglu.limit));
  float sigmoid = gate * (-kLog2E * swiglu.alpha);
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 0f3F800000; rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  return gate * sigmoid * (up + swiglu.up_offset);
}

}  // namespace blockscale::cuda
