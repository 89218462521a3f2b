// The general store: any type of output, at any alignment, with alpha and beta.
#pragma once

#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/moe/epilogue.cuh"
#include "kernels/cuda/moe/work.h"

namespace blockscale::cuda {

// Adjacent values of a slot, from the weights' `row` on. It has no branch, so that later slots' loads can run ahead.
template <int kRows>
__device__ __forceinline__ void store_general(const GemmParams& product, bool live, int slot, int row,
                                              const float (&values)[kRows]) {
  const LinearCombination& linear = product.linear;
  const bool wide = linear.dtype == DType::kF32;
  const bool bf16 = linear.dtype == DType::kBf16;
  const int bytes = wide ? 4 : 2;
  const std::byte* from = static_cast<const std::byte*>(linear.c) + (slot * linear.c_stride + row) * bytes;
  std::byte* to = product.output + slot * product.output_stride_bytes + row * bytes;
#pragma unroll
  for (int i = 0; i < kRows; ++i, from += bytes, to += bytes) {
    const bool exists = live && row + i < product.rows;
    const uint32_t bits = load_once_if(exists && linear.beta != 0, wide, from);
    const float c = wide || bf16 ? __uint_as_float(bits << (wide ? 0 : 16)) : unpack_pair<DType::kF16>(bits).x;
    const float value = linear.alpha * values[i] + linear.beta * c;
    store_if<4>(exists && wide, to, __float_as_uint(value));
    store_if<2>(exists && !wide, to, bf16 ? pack_pair<DType::kBf16>(value, 0) : pack_pair<DType::kF16>(value, 0));
  }
}

}  // namespace blockscale::cuda
