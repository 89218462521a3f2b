// An MMA of sm_120 holds its scheduler's tensor core for 16 cycles. Two and a half of Hopper's take about as long.
#pragma once

#include <cstdint>

namespace blockscale::stand_ins {

__device__ __forceinline__ void warp_mma(float (&d)[4], uint4 a, uint2 b) {
#define BLOCKSCALE_MMA(SHAPE, A, B) \
  "mma.sync.aligned." SHAPE ".row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {" A "}, {" B "}, {%0,%1,%2,%3}; "
#define BLOCKSCALE_WHOLE_MMA BLOCKSCALE_MMA("m16n8k16", "%4,%5,%6,%7", "%8,%9")
  asm volatile(BLOCKSCALE_WHOLE_MMA BLOCKSCALE_WHOLE_MMA BLOCKSCALE_MMA("m16n8k8", "%4,%5", "%8")
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#undef BLOCKSCALE_WHOLE_MMA
#undef BLOCKSCALE_MMA
}

}  // namespace blockscale::stand_ins
