// Between a thread's floats and element codes.
#pragma once

#include <array>

#include "formats/scaling.h"
#include "kernels/cuda/common/pairs.cuh"
#include "kernels/cuda/common/reduce.cuh"

namespace blockscale::cuda {

#if __CUDA_ARCH__ >= 890
constexpr bool kHasFp8Conversion = true;
#else
constexpr bool kHasFp8Conversion = false;
#endif

#if __CUDA_ARCH__ >= 1000
constexpr bool kHasFp4Conversion = true;
#else
constexpr bool kHasFp4Conversion = false;
#endif

// Two codes side by side, the first in the low bits. The hardware's conversion gives the same bits as `encode`.
template <Format kFormat>
__device__ uint32_t encode_pair(float first, float second) {
  if constexpr (kHasFp8Conversion && !is_fp4(kFormat)) {
    uint16_t pair = 0;
    if constexpr (kFormat == Format::kMxfp8E4m3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
    }
    return pair;
  } else if constexpr (kHasFp4Conversion && is_fp4(kFormat)) {
    uint32_t pair = 0;
    asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %2, %1; cvt.u32.u8 %0, pair; }"
        : "=r"(pair)
        : "f"(first), "f"(second));
    return pair;
  } else {
    return encode(first, element_of(kFormat)) | encode(second, element_of(kFormat)) << (is_fp4(kFormat) ? 4 : 8);
  }
}

// Whether no step of a division by way of the reciprocal can overflow. Only a scale that was cut off at its largest
// leaves quotients above 7.
__device__ inline bool has_safe_reciprocal(const BlockScale& scale) {
  return scale.byte < e4m3().max_code && scale.factor > 0x1p-60F && scale.factor < 0x1p60F;
}

template <Format kFormat, size_t kCount>
__device__ auto encode_run(std::array<float, kCount> values, BlockScale scale) {
  // The branches are outside the loops, so that the recipes that multiply do not also pay for a division.
  if (kHasFp4Conversion && kFormat == Format::kNvfp4 && scale.divides && has_safe_reciprocal(scale)) {
    // The divisions would now be most of the work. One correction makes a product their very result, as Brisebarre,
    // Muller and Raina prove (2004). The signs are so placed that a zero keeps its own.
    const float reciprocal = 1 / scale.factor;
#pragma unroll
    for (float& value : values) {
      const float quotient = __fmul_rn(value, reciprocal);
      value = fmaf(-fmaf(quotient, scale.factor, -value), reciprocal, quotient);
    }
  } else if (scale.divides) {
#pragma unroll
    for (float& value : values) value /= scale.factor;
  } else {
#pragma unroll
    for (float& value : values) value *= scale.factor;
  }
  std::array<uint8_t, code_bytes(kFormat, kCount)> codes;
#pragma unroll
  for (size_t i = 0; i < kCount; i += 2) {
    const uint32_t pair = encode_pair<kFormat>(values[i], values[i + 1]);
    codes[code_bytes(kFormat, i)] = static_cast<uint8_t>(pair);
    if constexpr (!is_fp4(kFormat)) codes[i + 1] = static_cast<uint8_t>(pair >> 8);
  }
  return codes;
}

// A thread holds an NVFP4 block, or half of an MX block whose other half is in the lane beside it.
template <Format kFormat>
__device__ float block_amax(const std::array<float, 16>& values) {
  int32_t amax = 0;
#pragma unroll
  for (const float value : values) amax = max(amax, magnitude_bits(value));
  if constexpr (block_size(kFormat) == 32) amax = max(amax, exchange(amax, 1));
  return float_from_bits(amax);
}

// The two codes in the low bits of `codes`.
template <Format kFormat>
__device__ float2 decode_pair(uint32_t codes) {
  if constexpr (kFormat == Format::kMxfp8E5m2) {
    return unpack_pair<DType::kF16>(__byte_perm(codes, 0, 0x1404));  // E5M2 is the top of FP16.
  } else if constexpr (kHasFp8Conversion && kFormat == Format::kMxfp8E4m3) {
    uint32_t pair = 0;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(codes)));
    return unpack_pair<DType::kF16>(pair);
  } else {
    constexpr int kBits = is_fp4(kFormat) ? 4 : 8;
    constexpr uint32_t kMask = (1 << kBits) - 1;
    return {decode(codes & kMask, element_of(kFormat)), decode(codes >> kBits & kMask, element_of(kFormat))};
  }
}

}  // namespace blockscale::cuda
