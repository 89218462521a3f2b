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
  } else {
    return encode(first, element_of(kFormat)) | encode(second, element_of(kFormat)) << (is_fp4(kFormat) ? 4 : 8);
  }
}

template <Format kFormat, size_t kCount>
__device__ auto encode_run(std::array<float, kCount> values, BlockScale scale) {
  // The branch is outside the loop, so that the recipes that multiply do not also pay for a division.
  if (scale.divides) {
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
