// A spare warp plays tcgen05's tensor core. The thread that issues MMAs only adds up their cycles, and posts each
// commit with the time at which they would end. The spare warp arrives on the commit's barrier at that time.
#pragma once

#include "kernels/cuda/common/ptx.cuh"

namespace blockscale::stand_ins {

// Its registers are named in the PTX, since the instructions that it stands in for take no argument for them.
class TensorCore {
  static constexpr int kCommits = 32;  // A ring has at most 16 stages, and tensor memory two tasks.
  static constexpr int kQueueBytes = 8 * kCommits;
  static constexpr int kCellBytes = 256;
  static constexpr uint32_t kLatency = 100;  // This is a guess at the cycles from an MMA's end to its arrival.
  static constexpr uint32_t kInBothCtas = 1;
  static constexpr uint32_t kStop = 2;

 public:
  static constexpr int kSmemBytes = kQueueBytes + kCellBytes;

  // Every thread calls it first, with the address of those bytes.
  __device__ __forceinline__ static void declare(uint32_t room) {
    asm volatile(
        ".reg .u32 core_room, core_busy_until, core_owed, core_posted; mov.u32 core_room, %0; "
        "mov.u32 core_busy_until, %%clock; mov.u32 core_owed, 0; mov.u32 core_posted, 0;" ::"r"(room));
  }

  // The whole spare warp calls it, before the CTA first meets.
  __device__ __forceinline__ static void clear() {
    for (uint32_t at = threadIdx.x % 32 * 4; at < kSmemBytes; at += 128)
      cuda::store_shared(room() + at, at < kQueueBytes ? 0 : __float_as_uint(static_cast<float>(at % 60) / 16 - 1));
  }

  // Some shared memory, which stands in for all of tensor memory.
  __device__ __forceinline__ static uint32_t cells() { return room() + kQueueBytes; }

  __device__ __forceinline__ static void owe(uint32_t cycles) {
    asm volatile("add.u32 core_owed, core_owed, %0;" ::"r"(cycles));
  }

  __device__ __forceinline__ static void commit(uint32_t barrier, bool in_both_ctas) {
    post(barrier | (in_both_ctas ? kInBothCtas : 0));
  }
  __device__ __forceinline__ static void stop() { post(kStop); }

  // The whole spare warp runs it, since a thread on its own would have to take turns with the waiting others.
  template <int kCtas>
  __device__ __forceinline__ static void serve() {
    const uint32_t lane = threadIdx.x % 32;
    for (uint32_t taken = 0;; ++taken) {
      const uint32_t entry = room() + taken % kCommits * 8;
      uint32_t end = 0;
      uint32_t barrier = 0;
      while (barrier == 0)
        asm volatile("ld.volatile.shared.v2.u32 {%0,%1}, [%2];" : "=r"(end), "=r"(barrier) : "r"(entry));
      if (barrier == kStop) return;
      cuda::store_shared(entry + 4, 0);
      while (static_cast<int32_t>(static_cast<uint32_t>(clock()) - end - kLatency) < 0) continue;
      if constexpr (kCtas == 1) {
        cuda::barrier_arrive(barrier, lane == 0);
      } else {
        cuda::barrier_arrive_remotely(cuda::in_cta(barrier & ~kInBothCtas, (blockIdx.x + lane) % kCtas),
                                      lane <= (barrier & kInBothCtas));
      }
    }
  }

 private:
  __device__ __forceinline__ static uint32_t room() {
    uint32_t address = 0;
    asm volatile("mov.u32 %0, core_room;" : "=r"(address));
    return address;
  }

  // The MMAs since the last commit start now, or when those before them end.
  __device__ __forceinline__ static void post(uint32_t word) {
    asm volatile(
        "{ .reg .u32 idle, entry; mov.u32 idle, %%clock; sub.u32 idle, idle, core_busy_until; max.s32 idle, idle, 0; "
        "add.u32 core_owed, core_owed, idle; add.u32 core_busy_until, core_busy_until, core_owed; "
        "mov.u32 core_owed, 0; and.b32 entry, core_posted, %1; mad.lo.u32 entry, entry, 8, core_room; "
        "st.volatile.shared.v2.u32 [entry], {core_busy_until, %0}; add.u32 core_posted, core_posted, 1; }" ::"r"(word),
        "n"(kCommits - 1)
        : "memory");
  }
};

}  // namespace blockscale::stand_ins
