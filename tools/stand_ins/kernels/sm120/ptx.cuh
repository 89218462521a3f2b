// The block-scaled mma.sync, and the ldmatrix of FP4 and of bytes.
#pragma once

#include "formats/format.h"
#include "kernels/cuda/common/ptx.cuh"
#include "stand_ins/warp_mma.cuh"

namespace blockscale::sm120 {

struct ScaleChoice {
  uint32_t word;
  uint16_t byte;
  uint16_t thread;
};

// The first MMA that names a word of scales uses it, so that its load cannot be dropped.
template <Format kA, Format kB>
__device__ __forceinline__ void scaled_mma(float (&d)[4], uint4 a, uint2 b, ScaleChoice of_a, ScaleChoice of_b) {
  const bool is_first = of_a.thread == 0 && of_b.thread == 0 && of_b.byte == 0;
  stand_ins::warp_mma(d, a, is_first ? uint2{b.x ^ of_a.word, b.y ^ of_b.word} : b);
}

__device__ __forceinline__ uint4 load_spread_matrices(uint32_t from) { return cuda::load_matrices(from); }
__device__ __forceinline__ uint4 load_transposed_bytes(uint32_t from) { return cuda::load_transposed_matrices(from); }

}  // namespace blockscale::sm120
