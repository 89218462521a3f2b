// Hopper's walk over its accumulators. A thread's rows are adjacent, so a warp stores whole sectors straight from
// registers.
#pragma once

#include "kernels/cuda/moe/epilogue.cuh"
#include "kernels/sm90/cta.cuh"

namespace blockscale::sm90 {

// Of each eight slots, a thread has this one and the next.
__device__ __forceinline__ int first_own_slot() { return static_cast<int>(threadIdx.x % 4 * 2); }

// What turns a thread's sums into values.
template <class C>
struct ThreadTerms {
  float multipliers[2 * C::kPairs];
  float biases[2 * C::kPairs];
  const float* slot_scales;  // Only E4M3 tokens have these.

  __device__ float value(float sum, int row, int slot) const {
    return sum * (C::kFp8 ? slot_scales[slot] * multipliers[row] : multipliers[row]) + biases[row];
  }
};

struct SlotRange {
  int first;
  int count;
};

// Only a kernel that gathers its tokens runs layers.
template <class C>
constexpr cuda::EpilogueTraits epilogue_traits() {
  return {.rows = 2 * C::kPairs, .type = C::kType, .activates = C::kGathers, .quantizes = C::kFp8};
}

// `row` is the thread's first row of the weights.
template <class C>
__device__ __forceinline__ void store_directly(const Phase& phase, int group, int row, SlotRange slots,
                                               const ThreadTerms<C>& terms, const typename C::Accumulators& acc) {
  const cuda::GemmParams& product = phase.product;
  cuda::run_epilogue<epilogue_traits<C>()>(
      product, product.group_at(group), row, phase.vector_stores, [&](int offset, auto write) {
        const int first = first_own_slot();
        const int slots_left = row < product.rows ? slots.count - first : 0;
        const int64_t stride_bytes = product.output_stride_bytes;
        std::byte* output = product.output + (slots.first + first) * stride_bytes + offset;
#pragma unroll
        for (int j = 0; j < C::kMaxSlots / 8; ++j, output += 8 * stride_bytes) {
          if ((j == 1 || j % 2 == 0) && 8 * j >= slots.count) break;
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            float values[2 * C::kPairs];
#pragma unroll
            for (int own = 0; own < 2 * C::kPairs; ++own)
              values[own] = terms.value(acc[own / 2][4 * j + own % 2 * 2 + i], own, 8 * j + first + i);
            write(8 * j + i < slots_left, output + i * stride_bytes, values, slots.first + first + 8 * j + i);
          }
        }
      });
}

}  // namespace blockscale::sm90
