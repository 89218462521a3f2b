// The epilogue. A thread's rows are adjacent, so with two pairs a warp stores whole sectors straight from registers.
#pragma once

#include "kernels/cuda/epilogue.cuh"
#include "kernels/sm90/block.cuh"

namespace blockscale::sm90 {

// Calls write(live, output row, values) with the thread's scaled and biased rows, for each of its slots.
template <class C, class Write>
__device__ __forceinline__ void for_each_slot(const cuda::Product& product, const typename C::TaskSlot& slot,
                                              int task_row, int column, const typename C::Sums& sums, Write write) {
  constexpr int kRows = 2 * C::kPairs;
  const int slots = uniform(slot.task.slots);
  const int first = static_cast<int>(threadIdx.x % 4 * 2);
  const int slots_left = slot.task.first_band * kBandRows + task_row < product.rows ? slots - first : 0;
  const auto multipliers = slot.header.multipliers;
  float biases[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) biases[row] = product.has_bias ? slot.biases[task_row + row] : 0;
  const int64_t stride_bytes = product.output_stride_bytes;
  std::byte* output = product.output + (slot.task.first_slot + first) * stride_bytes + 2 * column;

#pragma unroll
  for (int j = 0; j < C::kMaxSlots / 8; ++j, output += 8 * stride_bytes) {
    if ((j == 1 || j % 2 == 0) && 8 * j >= slots) break;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float values[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        values[row] = sums[row / 2][4 * j + row % 2 * 2 + i] * multipliers[row % 2] + biases[row];
      }
      write(8 * j + i < slots_left, output + i * stride_bytes, values);
    }
  }
}

// `task_row` is the thread's first row, counted from the task's.
template <class C>
__device__ __forceinline__ void store(const Phase& phase, const Swiglu& swiglu, const typename C::TaskSlot& slot,
                                      int task_row, const typename C::Sums& sums) {
  constexpr int kRows = 2 * C::kPairs;
  using Values = float[kRows];
  const cuda::Product& product = phase.product;
  const int row = slot.task.first_band * kBandRows + task_row;
  if (product.gated) {
    for_each_slot<C>(product, slot, task_row, row / 2, sums, [&](bool live, std::byte* to, const Values& values) {
      const float low = cuda::apply_swiglu(swiglu, values[0], values[1]);
      const float high = C::kPairs == 2 ? cuda::apply_swiglu(swiglu, values[kRows - 2], values[kRows - 1]) : 0;
      store_if<kRows>(live, to, cuda::pack_pair<C::kType>(low, high));
    });
  } else if (phase.vector_stores) {
    for_each_slot<C>(product, slot, task_row, row, sums, [&](bool live, std::byte* to, const Values& values) {
      store_if<2 * kRows>(live, to, cuda::pack_pair<C::kType>(values[0], values[1]),
                          cuda::pack_pair<C::kType>(values[kRows - 2], values[kRows - 1]));
    });
  } else {
    const int rows_left = product.rows - row;
    for_each_slot<C>(product, slot, task_row, row, sums, [&](bool live, std::byte* to, const Values& values) {
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        store_if<2>(live && i < rows_left, to + 2 * i, cuda::pack_pair<C::kType>(values[i], 0));
    });
  }
}

}  // namespace blockscale::sm90
