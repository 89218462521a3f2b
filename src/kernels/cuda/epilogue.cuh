// Arithmetic that GPU back ends share after their MMAs.
#pragma once

#include <cstdint>

#include "formats/dtype.h"
#include "formats/layer.h"

namespace blockscale::cuda {

template <DType kType>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t pair = 0;
  if constexpr (kType == DType::kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <DType kType>
__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
  if constexpr (kType == DType::kBf16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
  float2 values;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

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
