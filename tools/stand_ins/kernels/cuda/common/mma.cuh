// The 16-bit mma.sync, at an RTX PRO 6000's rate.
#pragma once

#include "formats/dtype.h"
#include "stand_ins/warp_mma.cuh"

namespace blockscale::cuda {

template <DType kType>
__device__ __forceinline__ void mma_16x8x16(float (&d)[4], const uint32_t (&a)[4], uint2 b) {
  stand_ins::warp_mma(d, {a[0], a[1], a[2], a[3]}, b);
}

}  // namespace blockscale::cuda
