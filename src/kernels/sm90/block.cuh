// What the warps of a block share: a ring of tasks, and a ring of stages that hold the tasks' operands.
#pragma once

#include "arch/table.h"
#include "kernels/sm90/params.h"
#include "kernels/sm90/ptx.cuh"

namespace blockscale::sm90 {

inline constexpr int kTasks = 4;
inline constexpr int kTokenThreads = 64;

struct alignas(16) Task {
  int32_t slots;  // 0 ends the kernel.
  int32_t phase;
  int32_t bands;
  int32_t stage_chunks;
  int32_t first_slot;
  int32_t first_band;
  int32_t token_tile;
};

template <Format kFormatOf, DType kTypeOf, Tiling kTilingOf>
struct Config {
  static constexpr Format kFormat = kFormatOf;
  static constexpr DType kType = kTypeOf;
  static constexpr int kWarpgroups = kTilingOf.warpgroups;
  static constexpr int kPairs = kTilingOf.pairs;
  static constexpr int kMaxSlots = kTilingOf.max_slots;
  static constexpr bool kSplitsK = kTilingOf.splits_k();
  static constexpr int kChunkBytes = chunk_bytes(kFormat);
  static constexpr int kThreads = 128 * (kWarpgroups + 1);

  // sums[p][4j + i] is the even row of the thread's pair p and sums[p][4j + 2 + i] the odd row, both for slot
  // 8j + 2t + i, where t is the thread's place in its quad.
  using Sums = float[kPairs][kMaxSlots / 2];

  struct TaskSlot {
    Task task;
    Header header;  // The header and the biases arrive with the task's first stage.
    float biases[kWarpgroups * kPairs * kBandRows];
    float4 partial_sums[kSplitsK ? (kWarpgroups - 1) * kMaxSlots / 8 * 128 : 1];
  };

  // The stages follow it.
  struct alignas(kSwizzleBytes) Shared {
    uint64_t stage_full[kMaxStages];
    uint64_t stage_empty[kMaxStages];
    uint64_t task_posted[kTasks];
    uint64_t task_done[kTasks];
    uint64_t task_retired[kTasks];
    TaskSlot slots[kTasks];
  };

  static constexpr int kRingBytes = kSm90.smem_per_block - sizeof(Shared);
};

// One warp's place in the ring of stages.
template <class C>
class StageCursor {
 public:
  __device__ StageCursor(const Params& params, typename C::Shared& shared) : params_(params), shared_(shared) {}

  __device__ uint32_t data() const { return shared_address(&shared_ + 1) + index_ * params_.stage_bytes; }
  __device__ uint32_t full() const { return shared_address(shared_.stage_full) + index_ * 8; }
  __device__ uint32_t empty() const { return shared_address(shared_.stage_empty) + index_ * 8; }
  __device__ void wait_until_full() const { barrier_wait(full(), parity_); }
  __device__ void wait_until_empty() const { barrier_wait(empty(), parity_ ^ 1); }
  __device__ void next() {
    if (++index_ == params_.stages) {
      index_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  const Params& params_;
  typename C::Shared& shared_;
  int index_ = 0;
  uint32_t parity_ = 0;
};

// One warp's place in the ring of tasks. A task is posted, then done (stored), then retired (its slot is free).
template <class C>
class TaskCursor {
 public:
  __device__ explicit TaskCursor(typename C::Shared& shared) : shared_(shared) {}

  __device__ int index() const { return count_ % kTasks; }
  __device__ typename C::TaskSlot& slot() const { return shared_.slots[index()]; }

  __device__ void post(const Task& task) const {
    barrier_wait(shared_address(shared_.task_retired + index()), parity() ^ 1);
    slot().task = task;
    barrier_arrive(shared_address(shared_.task_posted + index()));
  }
  // False at the end of the kernel.
  __device__ bool wait_until_posted() const {
    barrier_wait(shared_address(shared_.task_posted + index()), parity());
    return slot().task.slots != 0;
  }
  __device__ void mark_warp_done() const {
    __syncwarp();
    barrier_arrive(shared_address(shared_.task_done + index()), threadIdx.x % 32 == 0);
  }
  __device__ void wait_until_done() const { barrier_wait(shared_address(shared_.task_done + index()), parity()); }
  __device__ void retire() const { barrier_arrive(shared_address(shared_.task_retired + index())); }
  __device__ void next() { ++count_; }

 private:
  __device__ uint32_t parity() const { return count_ / kTasks % 2; }

  typename C::Shared& shared_;
  uint32_t count_ = 0;
};

template <class C>
__device__ __forceinline__ void init_barriers(typename C::Shared& shared) {
  constexpr int kMultiplyingWarps = 4 * C::kWarpgroups;
  if (threadIdx.x < kMaxStages) {
    barrier_init(shared_address(shared.stage_full + threadIdx.x), 1 + kTokenThreads);
    barrier_init(shared_address(shared.stage_empty + threadIdx.x), kMultiplyingWarps);
    if (threadIdx.x < kTasks) {
      barrier_init(shared_address(shared.task_posted + threadIdx.x), 1);
      barrier_init(shared_address(shared.task_done + threadIdx.x), kMultiplyingWarps);
      barrier_init(shared_address(shared.task_retired + threadIdx.x), 1);
    }
    fence_async_proxy();
  }
  __syncthreads();
}

}  // namespace blockscale::sm90
