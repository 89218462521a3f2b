// The Hopper instructions that the kernel uses, a function for each. Shared memory goes by its 32-bit address.
#pragma once

#include <cstdint>

#include "formats/dtype.h"

namespace blockscale::sm90 {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same value, which ptxas now knows to be uniform over the warp and can keep in a uniform register.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0U, value, 0); }

__device__ __forceinline__ bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// In test builds a wait that never ends traps, so that a protocol bug cannot hang the device.
#ifdef BLOCKSCALE_BOUNDED_WAITS
#define BLOCKSCALE_SPIN(TRY)                                                                        \
  "{ .reg .pred done; .reg .u32 value, tries; " TRY " @done bra END; mov.u32 tries, 0; AGAIN: " TRY \
  " @done bra END; add.u32 tries, tries, 1;"                                                        \
  " setp.eq.u32 done, tries, 0x1000000; @!done bra AGAIN; trap; END: }"
#else
#define BLOCKSCALE_SPIN(TRY) "{ .reg .pred done; .reg .u32 value; AGAIN: " TRY " @!done bra AGAIN; }"
#endif

__device__ __forceinline__ void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void barrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(BLOCKSCALE_SPIN("mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;")::"r"(barrier), "r"(parity)
               : "memory");
}

// Predicated in PTX, so that the caller stays one basic block.
__device__ __forceinline__ void barrier_arrive(uint32_t barrier, bool arrives = true) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier),
               "r"(static_cast<int>(arrives))
               : "memory");
}

__device__ __forceinline__ void barrier_arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's copy_16_bytes so far have landed.
__device__ __forceinline__ void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A counter in global memory, between blocks.
__device__ __forceinline__ void counter_release(int32_t* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ void counter_acquire(const int32_t* counter, int32_t target) {
  asm volatile(BLOCKSCALE_SPIN("ld.acquire.gpu.global.u32 value, [%0]; setp.eq.u32 done, value, %1;")::"l"(counter),
               "r"(target)
               : "memory");
}

__device__ __forceinline__ uint64_t cache_policy(bool read_once) {
  uint64_t policy = 0;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

__device__ __forceinline__ void copy_bulk(uint32_t to, const void* from, int bytes, uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// If `copies`, writes 16 bytes: the source's, or with `zeros` zeros, and then the source is not read.
__device__ __forceinline__ void copy_16_bytes(uint32_t to, const void* from, bool copies, bool zeros) {
  asm volatile(
      "{ .reg .pred p, z; setp.ne.u32 p, %2, 0; setp.ne.u32 z, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, z; "
      "}" ::"r"(to),
      "l"(from), "r"(static_cast<int>(copies)), "r"(static_cast<int>(zeros))
      : "memory");
}

__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Orders ordinary writes to shared memory before the tensor cores' and the copy engine's accesses.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kWords>
__device__ __forceinline__ void load_shared(uint32_t* to, uint32_t from) {
  if constexpr (kWords == 4) {
    asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from));
  } else if constexpr (kWords == 2) {
    asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(from));
  } else {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(to[0]) : "r"(from));
  }
}

// Stores the first kBytes of {low, high}.
template <int kBytes>
__device__ __forceinline__ void store_if(bool stores, void* to, uint32_t low, uint32_t high = 0) {
#define BLOCKSCALE_IF "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p "
  const int flag = static_cast<int>(stores);
  if constexpr (kBytes == 8) {
    asm volatile(BLOCKSCALE_IF "st.global.v2.b32 [%1], {%2,%3}; }" ::"r"(flag), "l"(to), "r"(low), "r"(high));
  } else if constexpr (kBytes == 4) {
    asm volatile(BLOCKSCALE_IF "st.global.b32 [%1], %2; }" ::"r"(flag), "l"(to), "r"(low));
  } else {
    asm volatile(BLOCKSCALE_IF "st.global.b16 [%1], %2; }" ::"r"(flag), "l"(to), "h"(static_cast<uint16_t>(low)));
  }
#undef BLOCKSCALE_IF
}

// Both halves of `pair` times one half of `factors`. Picking the half is free.
template <DType kType>
__device__ __forceinline__ uint32_t multiply_pair(uint32_t pair, uint32_t factors, int half) {
  uint32_t factor = 0;
  if (half == 0) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(factor) : "r"(factors));
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(factor) : "r"(factors));
  }
  if constexpr (kType == DType::kBf16) {
    asm("mul.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factor));
  } else {
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factor));
  }
  return pair;
}

// A K-major tile in the 128-byte swizzle, from its address in units of 16 bytes. Eight rows are 1024 bytes.
__device__ __forceinline__ uint64_t swizzled_descriptor(uint32_t address_16) {
  return uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | address_16;
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// No computation of the value moves across this point.
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)); }
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)); }

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace blockscale::sm90
