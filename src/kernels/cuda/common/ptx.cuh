// The instructions that GPU back ends share, a function for each. Shared memory goes by its 32-bit address.
// Ampere has the 16-byte copies, loads, stores and arithmetic; the rest came with sm_90.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/dtype.h"

namespace blockscale::cuda {
inline namespace ptx {

// A thread's share of an MMA's A operand: 16 rows by 16 k to a warp.
using Fragment = uint32_t[4];

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// In test builds a wait that never ends traps, so that a protocol bug cannot hang the device.
#ifdef BLOCKSCALE_BOUNDED_WAITS
#ifndef BLOCKSCALE_MOST_TRIES
#define BLOCKSCALE_MOST_TRIES "0x1000000"
#endif
#define BLOCKSCALE_SPIN(TRY)                                                                        \
  "{ .reg .pred done; .reg .u32 value, tries; " TRY " @done bra END; mov.u32 tries, 0; AGAIN: " TRY \
  " @done bra END; add.u32 tries, tries, 1;"                                                        \
  " setp.eq.u32 done, tries, " BLOCKSCALE_MOST_TRIES "; @!done bra AGAIN; trap; END: }"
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

// The same test, once and without waiting.
__device__ __forceinline__ bool barrier_has_passed(uint32_t barrier, uint32_t parity) {
  uint32_t passed = 0;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(passed)
               : "r"(barrier), "r"(parity)
               : "memory");
  return passed != 0;
}

// Predicated in PTX, so that the caller stays one basic block.
// Every thread that has read a stage arrives itself. Racecheck does not let one speak for its warp, even after a sync.
__device__ __forceinline__ void barrier_arrive(uint32_t barrier, bool arrives = true) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier),
               "r"(static_cast<int>(arrives))
               : "memory");
}

__device__ __forceinline__ void barrier_arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ __forceinline__ void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Clusters. The address that one of this CTA's has in the CTA of that rank.
__device__ __forceinline__ uint32_t in_cta(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ __forceinline__ void barrier_arrive_remotely(uint32_t barrier, bool arrives) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(barrier),
               "r"(static_cast<int>(arrives))
               : "memory");
}

// Stores into another CTA's memory, and counts the bytes on its barrier.
__device__ __forceinline__ void send_float(uint32_t to, float value, uint32_t barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to),
               "r"(__float_as_uint(value)), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void send_vector(uint32_t to, const float4& values, uint32_t barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(to),
               "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
               : "memory");
}

// Between barrier_init and cluster_arrive.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Whole warps call these two.
__device__ __forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

__device__ __forceinline__ void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// The 128 bytes there are dead: L2 need not write them to DRAM.
__device__ __forceinline__ void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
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

// On sm_120 a copy to shared::cluster becomes a call into the driver, and Hopper's first toolkits have no other.
#if __CUDA_ARCH__ >= 1200
#define BLOCKSCALE_OWN_SHARED "shared::cta"
#else
#define BLOCKSCALE_OWN_SHARED "shared::cluster"
#endif

__device__ __forceinline__ void copy_bulk(uint32_t to, const void* from, int bytes, uint32_t barrier, uint64_t policy) {
  asm volatile("cp.async.bulk." BLOCKSCALE_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
               : "memory");
}

#undef BLOCKSCALE_OWN_SHARED

// If `copies`, writes 16 bytes: the source's, or with `zeros` zeros, and then the source is not read.
__device__ __forceinline__ void copy_16_bytes(uint32_t to, const void* from, bool copies, bool zeros) {
  asm volatile(
      "{ .reg .pred p, z; setp.ne.u32 p, %2, 0; setp.ne.u32 z, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, z; "
      "}" ::"r"(to),
      "l"(from), "r"(static_cast<int>(copies)), "r"(static_cast<int>(zeros))
      : "memory");
}

// Writes 16 bytes: that many of the source's, and then zeros.
__device__ __forceinline__ void copy_up_to_16_bytes(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

__device__ __forceinline__ void copy_4_bytes(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_for_commits() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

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

__device__ __forceinline__ void store_shared(uint32_t to, uint32_t word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

// The 128-byte swizzle: where the 16 bytes that hold k = 8 * chunk, ... of a line of 64 lie in its tile.
constexpr uint32_t swizzled_offset(uint32_t line, uint32_t chunk) { return line * 128 + (chunk ^ line % 8) * 16; }

// Four 8 x 8 matrices of an MMA's operands. Lane 8j + n names the 16 bytes of row n of matrix j.
__device__ __forceinline__ uint4 load_matrices(uint32_t from) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(from)
               : "memory");
  return words;
}

__device__ __forceinline__ uint4 load_transposed_matrices(uint32_t from) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(from)
               : "memory");
  return words;
}

// Four bytes or two, or else 0. It may run ahead of stores, so nothing may have written there since the kernel began.
__device__ __forceinline__ uint32_t load_once_if(bool loads, bool four, const void* from) {
  uint32_t bits = 0;
  asm volatile(
      "{ .reg .pred p, q; setp.ne.u32 p, %1, 0; setp.ne.u32 q, %2, 0; @p ld.global.nc.u32 %0, [%3]; "
      "@q ld.global.nc.u16 %0, [%3]; }"
      : "+r"(bits)
      : "r"(static_cast<int>(loads && four)), "r"(static_cast<int>(loads && !four)), "l"(from));
  return bits;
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
  } else if constexpr (kBytes == 1) {
    asm volatile(BLOCKSCALE_IF "st.global.b8 [%1], %2; }" ::"r"(flag), "l"(to), "r"(low));
  } else {
    asm volatile(BLOCKSCALE_IF "st.global.b16 [%1], %2; }" ::"r"(flag), "l"(to), "h"(static_cast<uint16_t>(low)));
  }
#undef BLOCKSCALE_IF
}

// Each half of `pair` times that half of `factors`.
template <DType kType>
__device__ __forceinline__ uint32_t multiply_halves(uint32_t pair, uint32_t factors) {
  if constexpr (kType == DType::kBf16) {
#if __CUDA_ARCH__ >= 900
    asm("mul.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
#else
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(0x80008000));
#endif
  } else {
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  }
  return pair;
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
  return multiply_halves<kType>(pair, factor);
}

// The same value, which ptxas now knows to be uniform over the warp and can keep in a uniform register.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0U, value, 0); }

__device__ __forceinline__ bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// Arrives once this thread's copy_16_bytes so far have landed.
__device__ __forceinline__ void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Orders ordinary writes to shared memory before the tensor cores' and the copy engine's accesses.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace ptx
}  // namespace blockscale::cuda
