// The general store: any type of output, at any alignment, with alpha and beta.
#pragma once

#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/work.h"

namespace blockscale::cuda {

// Adjacent values of a slot, from the weights' `row` on. It has no branch, so that later slots' loads can run ahead.
template <int kRows>
__device__ __forceinline__ void store_blended(const Product& product, bool live, int slot, int row,
                                              const float (&values)[kRows]) {
  const Blend& blend = product.blend;
  const bool wide = blend.dtype == DType::kF32;
  const bool bf16 = blend.dtype == DType::kBf16;
  const int bytes = wide ? 4 : 2;
  const std::byte* from = static_cast<const std::byte*>(blend.c) + (slot * blend.c_stride + row) * bytes;
  std::byte* to = product.output + slot * product.output_stride_bytes + row * bytes;
#pragma unroll
  for (int i = 0; i < kRows; ++i, from += bytes, to += bytes) {
    const bool exists = live && row + i < product.rows;
    const uint32_t bits = load_once_if(exists && blend.beta != 0, wide, from);
    const float c = wide || bf16 ? __uint_as_float(bits << (wide ? 0 : 16)) : unpack_pair<DType::kF16>(bits).x;
    const float value = blend.alpha * values[i] + blend.beta * c;
    store_if<4>(exists && wide, to, __float_as_uint(value));
    store_if<2>(exists && !wide, to, bf16 ? pack_pair<DType::kBf16>(value, 0) : pack_pair<DType::kF16>(value, 0));
  }
}

}  // namespace blockscale::cuda
