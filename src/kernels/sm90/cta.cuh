// What the warps of a CTA share: a ring of tasks, and a ring of stages that hold the tasks' operands.
#pragma once

#include <algorithm>
#include <type_traits>

#include "arch/table.h"
#include "kernels/cuda/common/dispatch.cuh"
#include "kernels/cuda/common/ring.cuh"
#include "kernels/sm90/fp8_decode.cuh"
#include "kernels/sm90/params.h"
#include "kernels/sm90/ptx.cuh"

namespace blockscale::sm90 {

inline constexpr int kTasks = 4;
inline constexpr int kTokenThreads = 128;

struct alignas(16) Task {
  int32_t slots;  // 0 ends the kernel.
  int32_t phase;
  int32_t first_band;
  int32_t first_slot;
  int32_t token_tile;
  int32_t group;
};

// What the main loop and the epilogue know of a CTA. They also need its stage_chunks.
template <Format kFormatOf, DType kTypeOf, Tiling kTilingOf>
struct Shape {
  static constexpr Format kFormat = kFormatOf;
  static constexpr DType kType = kTypeOf;
  static constexpr int kWarpgroups = kTilingOf.warpgroups;
  static constexpr int kPairs = kTilingOf.pairs;
  static constexpr int kMaxSlots = kTilingOf.max_slots;
  static constexpr int kKWays = kTilingOf.k_ways;
  static constexpr int kBands = kTilingOf.bands();
  static constexpr int kSlotStep = kTilingOf.slot_step();
  static constexpr bool kFp8 = kTilingOf.fp8;
  static constexpr bool kRowMultipliers = kFp8 || has_float_scales(kFormat);  // Otherwise they are in the Header.
  static constexpr bool kRoundsWeights = kFp8 && kFormat == Format::kNvfp4;
  static constexpr int kChunkBytes = kTilingOf.weight_bytes(kFormat);
  static constexpr bool kGathers = kTilingOf.gathers;

  // acc[p][4j + i] is the even row of the thread's pair p and acc[p][4j + 2 + i] the odd row, both for slot
  // 8j + 2t + i, where t is the thread's place in its quad.
  using Accumulators = float[kPairs][kMaxSlots / 2];

  // Device code cannot refer to a constant of class type, but it can have a copy.
  static constexpr Tiling tiling() { return kTilingOf; }
  static constexpr int slot_bytes(int slots) { return tiling().slot_bytes(slots); }
};

// Adds another warpgroup's or CTA's sums for the j-th eight slots.
template <int kCount>
__device__ __forceinline__ void add_to(float (&acc)[kCount], int j, const float4& sums) {
  acc[4 * j] += sums.x;
  acc[4 * j + 1] += sums.y;
  acc[4 * j + 2] += sums.z;
  acc[4 * j + 3] += sums.w;
}

// A CTA of the persistent kernel.
template <Format kFormat, DType kType, Tiling kTiling>
struct Config : Shape<kFormat, kType, kTiling> {
  // Of the two further warpgroups, the second gathers tokens.
  static constexpr int kThreads = 128 * (kTiling.warpgroups + 2);
  static constexpr int kRegisters = kTiling.warpgroups == 2 ? 224 : 104;  // Those two can spare the rest.

  struct TaskEntry {
    Task task;
    // These two arrive with the task's first stage.
    float multipliers[Config::kRowMultipliers ? kTiling.bands() * kBandRows : sizeof(Header) / sizeof(float)];
    float biases[kTiling.bands() * kBandRows];
    alignas(16) float slot_scales[kTiling.fp8 ? kTiling.max_slots : 1];
    float4 partial_acc[kTiling.k_ways > 1 ? (kTiling.k_ways - 1) * kTiling.max_slots / 8 * 128 : 1];
  };

  // The stages follow this struct in shared memory.
  struct alignas(kSwizzleBytes) Shared {
    uint64_t stage_full[kStages];
    uint64_t stage_empty[kStages];
    uint64_t stage_gathered[kStages];
    uint64_t task_posted[kTasks];
    uint64_t task_scaled[kTasks];
    uint64_t task_done[kTasks];
    uint64_t task_retired[kTasks];
    TaskEntry entries[kTasks];
    fp8::MagnitudeTableIf<Config::kRoundsWeights> magnitudes;
  };

  static constexpr int kStageBytes = (kSm90.smem_per_block - sizeof(Shared)) / kStages / kSwizzleBytes * kSwizzleBytes;
  static constexpr int kSmemBytes = sizeof(Shared) + kStages * kStageBytes;

  static constexpr int stage_chunks(int slots) { return Config::tiling().chunks_in(kStageBytes, kFormat, slots); }
};

// One warp's place in the ring of stages.
template <class C>
class StageCursor : public cuda::RingPosition<kStages> {
 public:
  __device__ explicit StageCursor(typename C::Shared& shared) : shared_(shared) {}

  __device__ uint32_t data() const { return shared_address(&shared_ + 1) + stage() * C::kStageBytes; }
  __device__ uint32_t full() const { return shared_address(shared_.stage_full + stage()); }
  __device__ uint32_t empty() const { return shared_address(shared_.stage_empty + stage()); }
  __device__ uint32_t gathered() const { return shared_address(shared_.stage_gathered + stage()); }
  __device__ void wait_until_full() const { barrier_wait(full(), parity()); }
  __device__ void wait_until_empty() const { barrier_wait(empty(), parity() ^ 1); }
  // Waits until the stage that many before this one is full, if there is one.
  __device__ void wait_until_earlier_full(uint32_t stages) const {
    StageCursor earlier = *this;
    earlier.step_back(stages);
    earlier.wait_until_full();
  }

 private:
  typename C::Shared& shared_;
};

// One warp's place in the ring of tasks. A task is posted, then scaled (with FP8, its slots' scales are there), then
// done (stored), then retired (its entry is free).
template <class C>
class TaskCursor : public cuda::RingPosition<kTasks> {
 public:
  __device__ explicit TaskCursor(typename C::Shared& shared) : shared_(shared) {}

  __device__ int index() const { return static_cast<int>(stage()); }
  __device__ typename C::TaskEntry& entry() const { return shared_.entries[index()]; }

  __device__ void post(const Task& task) const {
    barrier_wait(shared_address(shared_.task_retired + index()), parity() ^ 1);
    if (!elect_one()) return;
    entry().task = task;
    barrier_arrive(shared_address(shared_.task_posted + index()));
  }
  // False at the end of the kernel.
  __device__ bool wait_until_posted() const {
    barrier_wait(shared_address(shared_.task_posted + index()), parity());
    return entry().task.slots != 0;
  }
  __device__ void mark_lane_scaled() const { barrier_arrive(shared_address(shared_.task_scaled + index())); }
  __device__ void wait_until_scaled() const { barrier_wait(shared_address(shared_.task_scaled + index()), parity()); }
  __device__ void mark_done() const { barrier_arrive(shared_address(shared_.task_done + index())); }
  __device__ void wait_until_done() const { barrier_wait(shared_address(shared_.task_done + index()), parity()); }
  __device__ void retire() const { barrier_arrive(shared_address(shared_.task_retired + index())); }

 private:
  typename C::Shared& shared_;
};

template <class C>
__device__ __forceinline__ void init_barriers(typename C::Shared& shared) {
  constexpr int kMultiplyingThreads = 128 * C::kWarpgroups;
  static_assert(kStages == kTasks, "a thread sets up one of each");
  if (threadIdx.x < kStages) {
    barrier_init(shared_address(shared.stage_full + threadIdx.x), 2);
    barrier_init(shared_address(shared.stage_gathered + threadIdx.x), kTokenThreads);
    barrier_init(shared_address(shared.stage_empty + threadIdx.x), kMultiplyingThreads);
    barrier_init(shared_address(shared.task_posted + threadIdx.x), 1);
    barrier_init(shared_address(shared.task_scaled + threadIdx.x), 32);
    barrier_init(shared_address(shared.task_done + threadIdx.x), kMultiplyingThreads);
    barrier_init(shared_address(shared.task_retired + threadIdx.x), 32);
    fence_async_proxy();
  }
  shared.magnitudes.fill();
  __syncthreads();
}

}  // namespace blockscale::sm90
