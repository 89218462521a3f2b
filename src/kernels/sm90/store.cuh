// The epilogue. A thread's rows are adjacent, so with two pairs a warp stores whole sectors straight from registers.
#pragma once

#include "kernels/cuda/common/codes.cuh"
#include "kernels/cuda/moe/store_general.cuh"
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
    multipliers[row] = entry.multipliers[C::kFp8 ? task_row + row : row % 2];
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

// `task_row` is the thread's first row, counted from the task's.
template <class C>
__device__ __forceinline__ void store(const Params& params, const Phase& phase, const typename C::TaskEntry& entry,
                                      int task_row, const typename C::Accumulators& acc) {
  constexpr int kRows = 2 * C::kPairs;
  using Values = float[kRows];
  const cuda::GemmParams& product = phase.product;
  const int row = entry.task.first_band * kBandRows + task_row;
  const auto activate = [&](const Values& values) {
    const float high = C::kPairs == 2 ? cuda::apply_gate(params.activation, values[kRows - 2], values[kRows - 1]) : 0;
    return cuda::pack_pair<C::kType>(cuda::apply_gate(params.activation, values[0], values[1]), high);
  };
  const bool gated = C::kTokenThreads != 0 && product.gated;
  if (C::kFp8 && gated && params.scales.hidden != 0) {
    const float factor = __uint_as_float((254U << 23) - __float_as_uint(params.scales.hidden));
    for_each_slot<C>(product, entry, task_row, row / 2, acc, [&](bool live, std::byte* to, const Values& values, int) {
      const float2 rounded = cuda::unpack_pair<C::kType>(activate(values));
      store_if<C::kPairs>(live, to, cuda::encode_pair<Format::kMxfp8E4m3>(rounded.x * factor, rounded.y * factor));
    });
  } else if (gated) {
    for_each_slot<C>(product, entry, task_row, row, acc, [&](bool live, std::byte* to, const Values& values, int) {
      store_if<kRows>(live, to, activate(values));
    });
  } else if (phase.vector_stores) {
    for_each_slot<C>(product, entry, task_row, 2 * row, acc, [&](bool live, std::byte* to, const Values& values, int) {
      store_if<2 * kRows>(live, to, cuda::pack_pair<C::kType>(values[0], values[1]),
                          cuda::pack_pair<C::kType>(values[kRows - 2], values[kRows - 1]));
    });
  } else {
    for_each_slot<C>(product, entry, task_row, 0, acc, [&](bool live, std::byte*, const Values& values, int own_slot) {
      cuda::store_general(product, live, own_slot, row, values);
    });
  }
}

}  // namespace blockscale::sm90
