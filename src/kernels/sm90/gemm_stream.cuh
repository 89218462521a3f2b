// How stream-K's partial sums pass between CTAs: through L2, as [CTA][eight slots][thread], behind a flag for each CTA.
//
// A release waits until the stores have reached L2, and an acquire takes a round trip. A spare warp does both for the
// multiplying ones, and meets those at a named barrier.
#pragma once

#include "kernels/sm90/gemm_cta.cuh"

namespace blockscale::sm90::gemm {

template <class C>
class StreamedSums {
 public:
  __device__ explicit StreamedSums(const Params& params) : params_(params) {}

  __device__ bool hands_on(const Task& task) const {
    return params_.order.streams && task.first_chunk + task.chunks < params_.phase.chunks;
  }
  __device__ bool takes_over(const Task& task) const {
    return params_.order.streams && task.first_chunk > 0 && !hands_on(task);
  }

  template <int N>
  __device__ __forceinline__ void hand_on(const float (&acc)[C::kMaxSlots / 2]) const {
    float4* const to = sums_of<N>(blockIdx.x);
#pragma unroll
    for (int j = 0; j < N / 8; ++j)
      __stcg(to + j * kThreads, {acc[4 * j], acc[4 * j + 1], acc[4 * j + 2], acc[4 * j + 3]});
    named_barrier_arrive(kStored, kThreads + 32);
  }

  // In a fixed order.
  template <int N>
  __device__ __forceinline__ void take_over(float (&acc)[C::kMaxSlots / 2]) const {
    uint32_t helper = params_.order.first_helper(blockIdx.x);
    named_barrier_sync(kArrived, kThreads + 32);
#pragma unroll 1
    do {
      const float4* const from = sums_of<N>(helper);
#pragma unroll
      for (int first = 0; first < N / 8; first += kInFlight) {
        float4 loaded[kInFlight];
#pragma unroll
        for (int j = first; j < min(first + kInFlight, N / 8); ++j) loaded[j - first] = __ldcg(from + j * kThreads);
#pragma unroll
        for (int j = first; j < min(first + kInFlight, N / 8); ++j) add_to(acc, j, loaded[j - first]);
#pragma unroll
        for (int i = 4 * first; i < 4 * min(first + kInFlight, N / 8); ++i) pin(acc[i]);
      }
    } while (++helper < blockIdx.x);
  }

  // The spare warp's whole job.
  __device__ __forceinline__ void relay() const {
    auto* const flags = reinterpret_cast<uint64_t*>(params_.hand_over.memory);
    const uint32_t lane = threadIdx.x % 32;
    cuda::wait_for_previous_kernel();
    if (params_.order.hands_on(blockIdx.x)) {
      named_barrier_sync(kStored, kThreads + 32);
      if (lane == 0) flag_release(flags + blockIdx.x, params_.hand_over.raised);
    }
    const uint32_t first = params_.order.first_helper(blockIdx.x);
    if (first == blockIdx.x) return;
    for (uint32_t helper = first + lane; helper < blockIdx.x; helper += 32) {
      flag_acquire(flags + helper, params_.hand_over.raised);
      flags[helper] = 0;
    }
    __syncwarp();
    named_barrier_arrive(kArrived, kThreads + 32);
  }

 private:
  static constexpr int kThreads = C::kMultiplyingThreads;
  static constexpr int kInFlight = C::kWarpgroups == 2 ? 16 : 8;  // The registers hold this many loads.
  static constexpr int kStored = 1 + C::kBands;                   // The named barriers after the bands' own.
  static constexpr int kArrived = kStored + 1;

  template <int N>
  __device__ float4* sums_of(uint32_t cta) const {
    auto* const first = reinterpret_cast<float4*>(params_.hand_over.memory + HandOver::kFlagsBytes);
    return first + (cta * (N / 8) * kThreads + threadIdx.x);
  }

  const Params& params_;
};

}  // namespace blockscale::sm90::gemm
