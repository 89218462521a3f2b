// Where a Blackwell kernel's stages and their barriers lie in shared memory.
#pragma once

#include "kernels/blackwell/operands.h"
#include "kernels/blackwell/ptx.cuh"
#include "kernels/cuda/common/ring.cuh"

namespace blockscale::blackwell {

using namespace cuda::ptx;

template <class Layout>
class Ring : public cuda::RingPosition<Layout::kStages> {
 public:
  static constexpr int kStages = Layout::kStages;
  using cuda::RingPosition<kStages>::stage;
  using cuda::RingPosition<kStages>::parity;

  // One thread calls this before anything else. The back end initialises its own barriers itself.
  __device__ static void init(int producers, int consumers) {
    for (Ring ring; ring.parity() == 0; ring.advance()) {
      barrier_init(ring.full(), producers);
      barrier_init(ring.empty(), consumers);
    }
  }
  __device__ static uint32_t own_barrier(int index) { return barrier(2 * kStages + index); }

  __device__ uint32_t b() const { return base() + stage() * Layout::kBBytes; }
  __device__ uint32_t a() const { return base() + kStages * Layout::kBBytes + stage() * Layout::kABytes; }
  __device__ uint32_t a_scales() const {
    return base() + kStages * (Layout::kABytes + Layout::kBBytes) + stage() * 2 * Layout::kScaleBytes;
  }
  __device__ uint32_t b_scales() const { return a_scales() + Layout::kScaleBytes; }
  __device__ uint32_t full() const { return barrier(stage()); }
  __device__ uint32_t empty() const { return barrier(kStages + stage()); }

  __device__ void wait_until_full() const { barrier_wait(full(), parity()); }
  __device__ void wait_until_empty() const { barrier_wait(empty(), parity() ^ 1); }

 private:
  __device__ static uint32_t base() {
    extern __shared__ __align__(1024) std::byte stages[];
    return shared_address(stages);
  }
  __device__ static uint32_t barrier(int index) { return base() + kStages * Layout::kStageBytes + 8 * index; }
};

// A box of kOwn codes, which meet kOther's.
template <Format kOwn, Format kOther, int kCtas = 1>
__device__ __forceinline__ void copy_codes(uint32_t to, const TensorMap& map, int col, int row, int batch,
                                           uint32_t barrier) {
  (is_spread(kOwn, kOther) ? copy_spread_box<kCtas> : copy_box<kCtas>)(to, map, col, row, batch, barrier);
}

// A warp's share of a task's result: two MMAs of 16 lines of A, by kLines of B.
template <int kLines>
using Accumulators = float[2][kLines / 8][4];

}  // namespace blockscale::blackwell
