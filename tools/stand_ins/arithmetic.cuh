// Arithmetic that costs more on Hopper than on Blackwell, and what stands in for it.
#pragma once

#include "kernels/cuda/common/codes.cuh"
#include "kernels/cuda/common/ptx.cuh"

namespace blockscale::cuda {

// Hopper multiplies pairs on its tensor cores' pipe, where they would hold up the stand-ins for MMAs.
template <>
__device__ __forceinline__ uint32_t ptx::multiply_pair<DType::kBf16>(uint32_t pair, uint32_t factors, int half) {
  return pair * factors + half;
}

// The conversion to E4M3 stands in for that to E2M1, after as many steps of arithmetic.
template <>
__device__ inline uint32_t encode_pair<Format::kMxfp4>(float first, float second) {
  return encode_pair<Format::kMxfp8E4m3>(first, second) & 0xFF;
}

template <>
__device__ inline auto encode_run<Format::kNvfp4, 16>(std::array<float, 16> values, BlockScale scale) {
  const float reciprocal = 1 / scale.factor;
#pragma unroll
  for (float& value : values) value = fmaf(-fmaf(value * reciprocal, scale.factor, -value), reciprocal, value);
  std::array<uint8_t, 8> codes;
#pragma unroll
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = encode_pair<Format::kMxfp4>(values[2 * i], values[2 * i + 1]);
  return codes;
}

}  // namespace blockscale::cuda
