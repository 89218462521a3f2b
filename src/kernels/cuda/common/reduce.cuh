// Sums over a warp and over a block, in a fixed order.
#pragma once

#include <cuda_runtime.h>

namespace blockscale::cuda {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

template <class T>
__device__ __forceinline__ T exchange(T value, int lane_mask) {
  return __shfl_xor_sync(kWholeWarp, value, lane_mask);
}

// Over each kLanes adjacent lanes: neighbours first, then pairs of neighbours, and so on.
template <int kLanes = 32>
__device__ __forceinline__ float lane_sum(float value) {
#pragma unroll
  for (int mask = 1; mask < kLanes; mask *= 2) value += exchange(value, mask);
  return value;
}

// Two sums in a row use different scratch, so each needs only one barrier.
class BlockSum {
 public:
  using Scratch = float[2][32];

  __device__ explicit BlockSum(Scratch& scratch) : scratch_(scratch) {}

  __device__ float operator()(float value) {
    float* const sums = scratch_[turn_ ^= 1];
    const unsigned lane = threadIdx.x % 32;
    value = lane_sum(value);
    if (lane == 0) sums[threadIdx.x / 32] = value;
    __syncthreads();
    return lane_sum(lane < blockDim.x / 32 ? sums[lane] : 0);
  }

 private:
  Scratch& scratch_;
  int turn_ = 0;
};

}  // namespace blockscale::cuda
