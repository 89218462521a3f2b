// Hopper's walk over its accumulators. A thread's rows are adjacent, so with two pairs a warp stores whole sectors
// straight from registers.
#pragma once

#include "kernels/cuda/moe/epilogue.cuh"
#include "kernels/sm90/cta.cuh"

namespace blockscale::sm90 {

// Calls write(live, output row, values, slot) with the thread's scaled and biased rows, for each of its slots.
template <class C, class Write>
__device__ __forceinline__ void for_each_slot(const cuda::GemmParams& product, const typename C::TaskEntry& entry,
                                              int task_row, int row_byte, const typename C::Accumulators& acc,
                                              Write write) {
  constexpr int kRows = 2 * C::kPairs;
  const int slots = uniform(entry.task.slots);
  const int first_slot = entry.task.first_slot;
  const int first = static_cast<int>(threadIdx.x % 4 * 2);
  const int slots_left = entry.task.first_band * kBandRows + task_row < product.rows ? slots - first : 0;
  float multipliers[kRows];
  float biases[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    multipliers[row] = entry.multipliers[C::kRowMultipliers ? task_row + row : row % 2];
    biases[row] = product.has_bias ? entry.biases[task_row + row] : 0;
  }
  const int64_t stride_bytes = product.output_stride_bytes;
  std::byte* output = product.output + (first_slot + first) * stride_bytes + row_byte;

#pragma unroll
  for (int j = 0; j < C::kMaxSlots / 8; ++j, output += 8 * stride_bytes) {
    if ((j == 1 || j % 2 == 0) && 8 * j >= slots) break;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float scale = C::kFp8 ? entry.slot_scales[8 * j + first + i] : 1;
      float values[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        values[row] = acc[row / 2][4 * j + row % 2 * 2 + i] * (scale * multipliers[row]) + biases[row];
      }
      write(8 * j + i < slots_left, output + i * stride_bytes, values, first_slot + first + 8 * j + i);
    }
  }
}

// `task_row` is the thread's first row, counted from the task's. Only a kernel that gathers its tokens runs layers.
template <class C>
__device__ __forceinline__ void store(const Phase& phase, const typename C::TaskEntry& entry, int task_row,
                                      const typename C::Accumulators& acc) {
  constexpr cuda::EpilogueTraits kTraits{
      .rows = 2 * C::kPairs, .type = C::kType, .activates = C::kTokenThreads != 0, .quantizes = C::kFp8};
  const int row = entry.task.first_band * kBandRows + task_row;
  cuda::run_epilogue<kTraits>(phase.product, row, phase.vector_stores, [&](int offset, auto write) {
    for_each_slot<C>(phase.product, entry, task_row, offset, acc, write);
  });
}

}  // namespace blockscale::sm90
