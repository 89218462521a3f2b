// The warp-level MMA of every GPU from Ampere on.
#pragma once

#include <cstdint>

#include "formats/dtype.h"

namespace blockscale::cuda {

template <DType kType>
__device__ __forceinline__ void mma_16x8x16(float (&d)[4], const uint32_t (&a)[4], uint2 b) {
#define BLOCKSCALE_MMA(TYPES)                                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y))
  if constexpr (kType == DType::kBf16) {
    BLOCKSCALE_MMA("bf16.bf16");
  } else {
    BLOCKSCALE_MMA("f16.f16");
  }
#undef BLOCKSCALE_MMA
}

__device__ __forceinline__ void mma_16x8x32_int8(uint32_t (&d)[4], const uint32_t (&a)[4], uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
}

}  // namespace blockscale::cuda
