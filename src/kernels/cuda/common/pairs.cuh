// Conversions between two floats and a register of two 16-bit values.
#pragma once

#include <cstdint>

#include "formats/dtype.h"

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

}  // namespace blockscale::cuda
