// The ways in which the GEMM kernel's sums leave a CTA, other than straight from registers: as boxes through TMA, and
// to the other CTAs of its cluster.
#pragma once

#include "kernels/sm90/gemm_cta.cuh"
#include "kernels/sm90/store.cuh"

namespace blockscale::sm90::gemm {

// Barrier 0 is the whole CTA's.
__device__ __forceinline__ void sync_band(int band, int warpgroups = 1) {
  named_barrier_sync(1 + band, 128 * warpgroups);
}

__device__ __forceinline__ float4 operator+(const float4& a, const float4& b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// An SM stores at most 32 bytes a cycle. Through TMA, that passes while the next task is multiplied.
template <class C, int N>
__device__ __forceinline__ void store_boxes(const Params& params, typename C::Shared& shared, const Task& task,
                                            int band, const ThreadTerms<C>& terms,
                                            const float (&acc)[C::kMaxSlots / 2]) {
  constexpr int kRoundSlots = N / C::memory().output_rounds(N);
  const uint32_t buffer = shared_address(shared.buffer()) + band * kRoundSlots * kOutputLineBytes;
  const uint32_t pair = threadIdx.x / 4 % 32;
  const bool issues = threadIdx.x % 128 == 0;
#pragma unroll
  for (int first = 0; first < N; first += kRoundSlots) {
    if (issues) wait_until_boxes_are_read();
    sync_band(band);
#pragma unroll
    for (int index = first / 4; index < (first + kRoundSlots) / 4; ++index) {
      const int j = index / 2;
      const int i = index % 2;
      const int slot = 8 * j + first_own_slot() + i;
      const uint32_t own = swizzled_offset(first_own_slot() + i, pair / 4) + pair % 4 * 4;
      store_shared(
          buffer + own + (8 * j - first) * kOutputLineBytes,
          cuda::pack_pair<C::kType>(terms.value(acc[4 * j + i], 0, slot), terms.value(acc[4 * j + 2 + i], 1, slot)));
    }
    fence_async_proxy();
    sync_band(band);
    if (issues)
      store_box(&params.output, (task.first_band + band) * kOutputLineBytes, task.tile.first_slot + first, buffer);
  }
}

// Adds the sums of the warpgroups that split a band's K into the first one's, in a fixed order.
template <class C, int N>
__device__ __forceinline__ void add_k_parts(typename C::Shared& shared, int band, int k_part,
                                            float (&acc)[C::kMaxSlots / 2]) {
  const auto partial = [&](int part, int j) -> float4& {
    const int vector = (band * (C::kKWays - 1) + part - 1) * (N / 8) + j;
    return reinterpret_cast<float4*>(shared.buffer())[vector * 128 + threadIdx.x % 128];
  };
  if (k_part != 0) {
#pragma unroll
    for (int j = 0; j < N / 8; ++j) partial(k_part, j) = {acc[4 * j], acc[4 * j + 1], acc[4 * j + 2], acc[4 * j + 3]};
  }
  sync_band(band, C::kKWays);
  if (k_part == 0) {
#pragma unroll
    for (int index = 0; index < (C::kKWays - 1) * (N / 8); ++index) {
      const int j = index % (N / 8);
      add_to(acc, j, partial(1 + index / (N / 8), j));
    }
  }
}

// A cluster's CTAs finish a split task's slots in turns of eight. The inbox, [CTA][turn][thread], takes the place of
// the ring, and each thread reads there what its twins in the other CTAs sent.
template <class C>
class ClusterSum {
 public:
  __device__ ClusterSum(const Params& params, typename C::Shared& shared, const Task& task, int band)
      : params_(params),
        task_(task),
        ctas_(static_cast<int>(params.order.cluster_ctas.value())),
        rank_(uniform(static_cast<int>(params.order.cluster_ctas.remainder(blockIdx.x)))),
        eighths_(ceil_div(task.tile.slots, 8)),
        turns_(turns_from(0)),
        inbox_(reinterpret_cast<float4*>(shared.buffer()) + 128 * band + threadIdx.x % 128),
        full_(shared_address(&shared.inbox_full)) {}

  // Sending is slow, at 16 bytes a cycle, even to the CTA itself.
  __device__ __forceinline__ void send(const float (&acc)[C::kMaxSlots / 2]) const {
    if (threadIdx.x == 0) {
      barrier_arrive_expecting(full_, (ctas_ - 1) * turns_from(rank_) * kThreads * int{sizeof(float4)});
    }
    float4* to = inbox_ + rank_ * turns_ * kThreads;
    int owner = 0;
#pragma unroll
    for (int j = 0; j < C::kMaxSlots / 8; ++j) {
      if (j >= eighths_) break;
      const float4 sums{acc[4 * j], acc[4 * j + 1], acc[4 * j + 2], acc[4 * j + 3]};
      if (owner == rank_) {
        *to = sums;
      } else {
        send_vector(in_cta(shared_address(to), owner), sums, in_cta(full_, owner));
      }
      const bool wraps = ++owner == ctas_;
      owner = wraps ? 0 : owner;
      to += wraps ? kThreads : 0;
    }
  }

  // In a fixed order.
  __device__ __forceinline__ void add_and_store(int row, const ThreadTerms<C>& terms) const {
    const cuda::GemmParams& product = params_.phase.product;
    barrier_wait(full_, 0);
    cuda::run_epilogue<epilogue_traits<C>()>(
        product, product.weights, row, params_.phase.vector_stores, [&](int offset, auto write) {
          const float4* from = inbox_;
#pragma unroll 2
          for (int j = rank_; j < eighths_; j += ctas_, from += kThreads) {
            float4 sum = from[0] + from[turns_ * kThreads];
            for (int cta = 2; cta < ctas_; ++cta) sum = sum + from[cta * turns_ * kThreads];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
              const int slot = 8 * j + first_own_slot() + i;
              const int64_t output_row = task_.tile.first_slot + slot;
              write(slot < task_.tile.slots && row < product.rows,
                    product.output + output_row * product.output_stride_bytes + offset,
                    {terms.value(i == 0 ? sum.x : sum.y, 0, slot), terms.value(i == 0 ? sum.z : sum.w, 1, slot)},
                    static_cast<int>(output_row));
            }
          }
        });
  }

 private:
  static constexpr int kThreads = 128 * C::kBands;
  static_assert((C::kMaxSlots / 8 + kMostClusterCtas - 1) * kThreads * int{sizeof(float4)} <=
                C::memory().bytes() - C::memory().head_bytes());

  __device__ int turns_from(int first) const {
    return static_cast<int>(params_.order.cluster_ctas.quotient(eighths_ - first + ctas_ - 1));
  }

  const Params& params_;
  const Task& task_;
  int ctas_;
  int rank_;
  int eighths_;
  int turns_;
  float4* inbox_;
  uint32_t full_;
};

}  // namespace blockscale::sm90::gemm
