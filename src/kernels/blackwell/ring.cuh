// Where a Blackwell kernel's stages and their barriers lie in shared memory.
#pragma once

#include "kernels/blackwell/operands.h"
#include "kernels/blackwell/ptx.cuh"
#include "kernels/cuda/common/ring.cuh"

namespace blockscale::blackwell {

using namespace cuda::ptx;

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % 32); }

// What a storing warpgroup has to itself.
struct Room {
  uint32_t address;
  int barrier;

  __device__ void meet() const { named_barrier_sync(barrier, 128); }
};

template <class OfLayout>
class Ring : public cuda::RingPosition<OfLayout::kStages> {
 public:
  using Layout = OfLayout;
  static constexpr int kStages = Layout::kStages;
  using cuda::RingPosition<kStages>::stage;
  using cuda::RingPosition<kStages>::parity;

  // A whole warp makes one. The shuffle keeps the address in a register, where ptxas would otherwise work it out again
  // from a special register at every stage.
  __device__ Ring() : base_(uniform(static_cast<int>(base()))) {}

  // One thread calls this before anything else. The back end initialises its own barriers itself.
  __device__ static void init(int producers, int consumers) {
    for (int stage = 0; stage < kStages; ++stage) {
      barrier_init(base() + barrier_offset(stage), producers);
      barrier_init(base() + barrier_offset(kStages + stage), consumers);
    }
  }
  __device__ static uint32_t own_barrier(int index) { return base() + barrier_offset(2 * kStages + index); }
  __device__ static Room room(int storer) {
    return {base() + barrier_offset(0) + Layout::kBarrierBytes + storer * Layout::kRoomBytes, 1 + storer};
  }

  __device__ uint32_t b() const { return b(stage()); }
  __device__ uint32_t a() const { return a(stage()); }
  __device__ uint32_t a_scales() const { return a_scales(stage()); }
  __device__ uint32_t b_scales() const { return a_scales() + Layout::kAScaleBytes; }
  __device__ uint32_t full() const { return base_ + barrier_offset(stage()); }
  __device__ uint32_t empty() const { return base_ + barrier_offset(kStages + stage()); }

  // The same places in any stage.
  __device__ uint32_t b(uint32_t stage) const { return base_ + stage * Layout::kBBytes; }
  __device__ uint32_t a(uint32_t stage) const { return b(kStages) + stage * Layout::kABytes; }
  __device__ uint32_t a_scales(uint32_t stage) const { return a(kStages) + stage * Layout::kScaleBytes; }

  __device__ void wait_until_full() const { barrier_wait(full(), parity()); }
  __device__ void wait_until_empty() const { barrier_wait(empty(), parity() ^ 1); }

  // Calls visit(whole) for each stage of that many chunks, and moves on. A stage is whole unless it lacks a chunk.
  template <class Visit>
  __device__ __forceinline__ void walk(int chunks, Visit visit) {
#pragma unroll 1
    for (int left = chunks; left > 0; left -= Layout::kChunks, this->advance()) visit(left >= Layout::kChunks);
  }

  // The same, once each stage is empty.
  template <class Issue>
  __device__ __forceinline__ void fill(int chunks, Issue issue) {
    walk(chunks, [&](bool whole) {
      wait_until_empty();
      issue(whole);
    });
  }

 private:
  __device__ static uint32_t base() {
    extern __shared__ __align__(1024) std::byte stages[];
    return shared_address(stages);
  }
  __device__ static uint32_t barrier_offset(uint32_t index) { return kStages * Layout::kStageBytes + 8 * index; }

  uint32_t base_;
};

// One thread runs a job's Loader over all the CTA's tasks. It must be chosen by elect_one(): ptxas wraps each copy of a
// thread that is chosen by its index in a loop over the lanes.
template <class Job, class Layout>
__device__ void load_tasks(const typename Job::Params& params, Ring<Layout>& ring) {
  Job::for_each_task(params, [&](const typename Job::Task& task) {
    typename Job::Loader loader(params, task);
    ring.fill(task.chunks, [&](bool whole) { loader.issue(ring, whole); });
  });
}

// A box of kOwn codes, which meet kOther's.
template <Format kOwn, Format kOther, int kCtas = 1>
__device__ __forceinline__ void copy_codes(uint32_t to, const TensorMap& map, int col, int row, int batch,
                                           uint32_t barrier) {
  (is_spread(kOwn, kOther) ? copy_spread_box<kCtas> : copy_box<kCtas>)(to, map, col, row, batch, barrier);
}

template <Sharing kSharing>
__device__ __forceinline__ int rank_in_cluster() {
  return static_cast<int>(blockIdx.x % ctas_of(kSharing));
}

// Those of a task's lines of B that this CTA's stages hold.
template <Sharing kSharing>
struct HeldLines {
  __device__ explicit HeldLines(int lines) : count(lines) {
    if constexpr (kSharing == Sharing::kPair) {
      const int half = mma_lines(kSharing, lines) / 2;
      first = rank_in_cluster<kSharing>() * half;
      count = max(min(lines - first, half), 0);
    }
  }

  int first = 0;
  int count;
};

// A warp's share of a task's result: two MMAs of 16 lines of A, by kLines of B.
template <int kLines>
using Accumulators = float[2][kLines / 8][4];

}  // namespace blockscale::blackwell
