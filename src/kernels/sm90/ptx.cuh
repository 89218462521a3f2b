// The instructions that only Hopper's kernels use, a function for each.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/common/ptx.cuh"

namespace blockscale::sm90 {

using namespace cuda::ptx;

__device__ __forceinline__ void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A counter in global memory, between CTAs.
__device__ __forceinline__ void counter_release(int32_t* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ void counter_acquire(const int32_t* counter, int32_t target) {
  asm volatile(BLOCKSCALE_SPIN("ld.acquire.gpu.global.u32 value, [%0]; setp.eq.u32 done, value, %1;")::"l"(counter),
               "r"(target)
               : "memory");
}

// The same for a word that one CTA sets.
__device__ __forceinline__ void flag_release(uint64_t* flag, uint64_t raised) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(raised) : "memory");
}

__device__ __forceinline__ void flag_acquire(const uint64_t* flag, uint64_t raised) {
  asm volatile("{ .reg .u64 seen; " BLOCKSCALE_SPIN(
                   "ld.acquire.gpu.global.u64 seen, [%0]; setp.eq.u64 done, seen, %1;") " }" ::"l"(flag),
               "l"(raised)
               : "memory");
}

__device__ __forceinline__ void take_ticket_if(bool takes, uint32_t* counter, uint32_t& ticket) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p atom.relaxed.gpu.global.inc.u32 %0, [%2], 0xFFFFFFFF; }"
               : "+r"(ticket)
               : "r"(static_cast<int>(takes)), "l"(counter)
               : "memory");
}

// Lands at the same address, and counts on the same barrier, in each CTA of the cluster that `ctas` has a bit for.
__device__ __forceinline__ void multicast_bulk(uint32_t to, const void* from, int bytes, uint32_t barrier,
                                               uint16_t ctas) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
      "%4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "h"(ctas)
      : "memory");
}

// One box of a map from cuda::box_map.
__device__ __forceinline__ void copy_box(uint32_t to, const void* map, int col, int row, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [%0], [%1, {%2,%3,%4}], "
      "[%5];" ::"r"(to),
      "l"(map), "r"(col), "r"(row), "r"(0), "r"(barrier)
      : "memory");
}

// The same, from shared memory. What lies outside the map is not written.
__device__ __forceinline__ void store_box(const void* map, int col, int row, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.tile.bulk_group [%0, {%1,%2,%3}], [%4];" ::"l"(map),
               "r"(col), "r"(row), "r"(0), "r"(from)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// This thread's boxes have left shared memory.
__device__ __forceinline__ void wait_until_boxes_are_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ __forceinline__ void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// A K-major tile in the 128-byte swizzle, from its address in units of 16 bytes. Eight rows are 1024 bytes.
__device__ __forceinline__ uint64_t swizzled_descriptor(uint32_t address_16) {
  uint64_t descriptor = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | address_16;
  asm("" : "+l"(descriptor));  // Or the compiler would add offsets to its low half alone.
  return descriptor;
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

__device__ __forceinline__ uint32_t high_word(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) >> 32;
}

// Zero, since no address has its top bit set. ptxas cannot know that, so this makes one value wait for another.
__device__ __forceinline__ uint32_t zero_from(uint32_t high_words) { return high_words >> 31; }

__device__ __forceinline__ const std::byte* offset_by(const std::byte* pointer, uint32_t count, uint32_t bytes) {
  asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(count), "r"(bytes));
  return pointer;
}

}  // namespace blockscale::sm90
