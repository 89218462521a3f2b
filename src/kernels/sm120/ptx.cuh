// The instructions that only sm_120's kernels use, a function for each.
#pragma once

#include "formats/format.h"
#include "kernels/cuda/common/ptx.cuh"

namespace blockscale::sm120 {

// A word of scales in each thread, and which of them an MMA reads: from `byte` on, in the threads of a quad that
// `thread` names. For A those are threads 2 * thread and the next.
struct ScaleChoice {
  uint32_t word;
  uint16_t byte;
  uint16_t thread;
};

// 16 lines of A by 8 of B, over 32 bytes of each.
template <Format kA, Format kB>
__device__ __forceinline__ void scaled_mma(float (&d)[4], uint4 a, uint2 b, ScaleChoice of_a, ScaleChoice of_b) {
#define BLOCKSCALE_MMA(SHAPE, KIND, SCALES, TYPES, SCALE_TYPE)                                                  \
  asm volatile("mma.sync.aligned." SHAPE ".row.col.kind::" KIND ".block_scale.scale_vec::" SCALES ".f32." TYPES \
               ".f32." SCALE_TYPE                                                                               \
               " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, %10, {%11,%12}, %13, {%14,%15};"         \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                 \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(of_a.word), "h"(of_a.byte),    \
                 "h"(of_a.thread), "r"(of_b.word), "h"(of_b.byte), "h"(of_b.thread))
#define BLOCKSCALE_BYTE_MMA(TYPES) BLOCKSCALE_MMA("m16n8k32", "mxf8f6f4", "1X", TYPES, "ue8m0")
  using enum Format;
  if constexpr (kA == kNvfp4) {
    BLOCKSCALE_MMA("m16n8k64", "mxf4nvf4", "4X", "e2m1.e2m1", "ue4m3");
  } else if constexpr (kA == kMxfp4 && kB == kMxfp4) {
    BLOCKSCALE_MMA("m16n8k64", "mxf4", "2X", "e2m1.e2m1", "ue8m0");
  } else if constexpr (kA == kMxfp4 && kB == kMxfp8E4m3) {
    BLOCKSCALE_BYTE_MMA("e2m1.e4m3");
  } else if constexpr (kA == kMxfp8E4m3 && kB == kMxfp4) {
    BLOCKSCALE_BYTE_MMA("e4m3.e2m1");
  } else if constexpr (kA == kMxfp8E5m2 && kB == kMxfp8E4m3) {
    BLOCKSCALE_BYTE_MMA("e5m2.e4m3");
  } else {
    static_assert(kA == kMxfp8E4m3 && kB == kMxfp8E4m3);
    BLOCKSCALE_BYTE_MMA("e4m3.e4m3");
  }
#undef BLOCKSCALE_BYTE_MMA
#undef BLOCKSCALE_MMA
}

// As load_matrices, but a row is 16 FP4 codes and 8 bytes of padding. Each code lands in the low bits of a byte.
__device__ __forceinline__ uint4 load_spread_matrices(uint32_t from) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n16.x4.shared.b8x16.b4x16_p64 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(from)
               : "memory");
  return words;
}

// Two 16 x 16 matrices of bytes, transposed. Each lane names a row. Thread t of quad g gets rows 4t to 4t + 3, of
// column g and then of column g + 8.
__device__ __forceinline__ uint4 load_transposed_bytes(uint32_t from) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m16n16.x2.trans.shared.b8 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(from)
               : "memory");
  return words;
}

}  // namespace blockscale::sm120
