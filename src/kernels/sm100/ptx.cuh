// tcgen05, a function for each instruction. Those marked .sync.aligned are for whole warps, and the rest for one
// thread. With kGroup 2 one acts on both CTAs of a pair, and a kernel must keep to one kGroup.
#pragma once

#include "formats/format.h"
#include "kernels/cuda/common/ptx.cuh"

namespace blockscale::sm100 {

// A whole warp calls it, and one of its threads runs `issue`.
template <class Issue>
__device__ __forceinline__ void as_issuer(Issue issue) {
  if (cuda::elect_one()) issue();
}

// Writes the address to `slot`, in shared memory. In a pair, the same warp of each CTA calls these two.
template <int kGroup>
__device__ __forceinline__ void allocate_columns(uint32_t slot, uint32_t columns) {
  asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(slot), "r"(columns),
               "n"(kGroup)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(kGroup) : "memory");
}

template <int kGroup>
__device__ __forceinline__ void free_columns(uint32_t address, uint32_t columns) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns), "n"(kGroup)
               : "memory");
}

// These two order tensor memory's accesses across a barrier.
__device__ __forceinline__ void fence_before_barrier() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
__device__ __forceinline__ void fence_after_barrier() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// A tile of scales, into four columns of each quarter of the lanes. Each CTA of a pair copies its own.
template <int kGroup>
__device__ __forceinline__ void copy_scales(uint32_t to, uint64_t from) {
  asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;" ::"r"(to), "l"(from), "n"(kGroup) : "memory");
}

#define BLOCKSCALE_MMA(KIND) "{ .reg .pred p; setp.ne.u32 p, %0, 0; tcgen05.mma.cta_group::%1.kind::" KIND

template <Format kA, Format kB, int kGroup>
__device__ __forceinline__ void scaled_mma(uint32_t acc, uint64_t a, uint64_t b, uint32_t instruction,
                                           uint32_t a_scales, uint32_t b_scales, bool adds) {
#define BLOCKSCALE_SCALED_MMA(KIND)                                                                                   \
  asm volatile(BLOCKSCALE_MMA(KIND) " [%2], %3, %4, %5, [%6], [%7], p; }" ::"r"(static_cast<int>(adds)), "n"(kGroup), \
               "r"(acc), "l"(a), "l"(b), "r"(instruction), "r"(a_scales), "r"(b_scales)                               \
               : "memory")
  if constexpr (kA == Format::kNvfp4) {
    BLOCKSCALE_SCALED_MMA("mxf4nvf4.block_scale.block16");
  } else if constexpr (is_fp4(kA) && is_fp4(kB)) {
    BLOCKSCALE_SCALED_MMA("mxf4.block_scale.block32");
  } else {
    BLOCKSCALE_SCALED_MMA("mxf8f6f4.block_scale.block32");
  }
#undef BLOCKSCALE_SCALED_MMA
}

// A is in tensor memory.
template <int kGroup>
__device__ __forceinline__ void plain_mma(uint32_t acc, uint32_t a, uint64_t b, uint32_t instruction, bool adds) {
  asm volatile(BLOCKSCALE_MMA("f16") " [%2], [%3], %4, %5, p; }" ::"r"(static_cast<int>(adds)), "n"(kGroup), "r"(acc),
               "r"(a), "l"(b), "r"(instruction)
               : "memory");
}

#undef BLOCKSCALE_MMA

// Arrives once this thread's copies and MMAs so far are done, in each of the cluster's first kCtas CTAs if above 1.
template <int kCtas, int kGroup>
__device__ __forceinline__ void arrive_when_done(uint32_t barrier) {
  static_assert(kGroup <= kCtas);
  if constexpr (kCtas == 1) {
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier)
                 : "memory");
  } else {
    asm volatile(
        "tcgen05.commit.cta_group::%2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;" ::"r"(
            barrier),
        "h"(static_cast<uint16_t>((1U << kCtas) - 1)), "n"(kGroup)
        : "memory");
  }
}

// 32 lanes by 32 columns, as the results of mma.sync would lie. The wait is in the same statement, so that the compiler
// cannot use the registers before it.
__device__ __forceinline__ void load_accumulators(float (&d)[2][4][4], uint32_t from) {
#define BLOCKSCALE_FOUR(R) "=f"((R)[0]), "=f"((R)[1]), "=f"((R)[2]), "=f"((R)[3])
#define BLOCKSCALE_SIXTEEN(R) \
  BLOCKSCALE_FOUR((R)[0]), BLOCKSCALE_FOUR((R)[1]), BLOCKSCALE_FOUR((R)[2]), BLOCKSCALE_FOUR((R)[3])
  asm volatile(
      "tcgen05.ld.sync.aligned.16x256b.x4.b32 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, [%32]; "
      "tcgen05.ld.sync.aligned.16x256b.x4.b32 {%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
      "[%33]; "
      "tcgen05.wait::ld.sync.aligned;"
      : BLOCKSCALE_SIXTEEN(d[0]), BLOCKSCALE_SIXTEEN(d[1])
      : "r"(from), "r"(from + (16 << 16))
      : "memory");
#undef BLOCKSCALE_SIXTEEN
#undef BLOCKSCALE_FOUR
}

// The same with a lane for each thread.
__device__ __forceinline__ void load_accumulators(float (&d)[32], uint32_t from) {
#define BLOCKSCALE_FOUR(I) "=f"(d[I]), "=f"(d[(I) + 1]), "=f"(d[(I) + 2]), "=f"(d[(I) + 3])
#define BLOCKSCALE_SIXTEEN(I) \
  BLOCKSCALE_FOUR(I), BLOCKSCALE_FOUR((I) + 4), BLOCKSCALE_FOUR((I) + 8), BLOCKSCALE_FOUR((I) + 12)
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x32.b32 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,"
      "%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, [%32]; "
      "tcgen05.wait::ld.sync.aligned;"
      : BLOCKSCALE_SIXTEEN(0), BLOCKSCALE_SIXTEEN(16)
      : "r"(from)
      : "memory");
#undef BLOCKSCALE_SIXTEEN
#undef BLOCKSCALE_FOUR
}

// 16 lanes by 32 columns, from four A fragments of mma.sync.
__device__ __forceinline__ void store_fragments(uint32_t to, const cuda::Fragment (&a)[4]) {
#define BLOCKSCALE_FOUR(R) "r"((R)[0]), "r"((R)[1]), "r"((R)[2]), "r"((R)[3])
  asm volatile(
      "tcgen05.st.sync.aligned.16x128b.x8.b32 [%0], {%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16};" ::"r"(
          to),
      BLOCKSCALE_FOUR(a[0]), BLOCKSCALE_FOUR(a[1]), BLOCKSCALE_FOUR(a[2]), BLOCKSCALE_FOUR(a[3])
      : "memory");
#undef BLOCKSCALE_FOUR
}

__device__ __forceinline__ void wait_for_fragments() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

}  // namespace blockscale::sm100
