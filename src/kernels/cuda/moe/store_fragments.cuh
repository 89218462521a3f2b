// From the accumulators of packed weights times slots to the output: the global scale, the bias, SwiGLU and the stores.
#pragma once

#include "kernels/cuda/moe/store_general.cuh"
#include "kernels/cuda/weights/band_layout.h"

namespace blockscale::cuda {

struct FragmentPlace {
  const std::byte* group;  // It starts with a bands::Header and the biases.
  int row;                 // The first of this thread's four.
  int first_slot;
  int slots;  // That exist, from there on.
};

// A thread has two adjacent pairs of rows, of slots 8j + 2t and 8j + 2t + 1. sum(pair, j, i) is register i of an MMA's
// result, and pack(low, high) rounds to the output's type.
template <int kSlots, class Sum, class Pack>
__device__ __forceinline__ void store_fragment_tile(const GemmParams& product, const ExpertActivation& activation,
                                                    const FragmentPlace& place, Sum sum, Pack pack) {
  const int row = place.row;
  if (row >= product.rows) return;
  const auto own_slot = static_cast<int>(threadIdx.x % 4 * 2);
  const auto multipliers = reinterpret_cast<const bands::Header*>(place.group)->multipliers;
  const float4 bias =
      product.has_bias ? reinterpret_cast<const float4*>(place.group + bands::kHeaderBytes)[row / 4] : float4{};
  const int64_t stride = product.output_stride_bytes;
  std::byte* const output = product.output + (place.first_slot + own_slot) * stride + (product.gated ? 1 : 2) * row;
  const auto for_each_slot = [&](auto write) {
#pragma unroll
    for (int index = 0; index < kSlots / 4; ++index) {
      const int j = index / 2;
      const int i = index % 2;
      write(8 * j + i + own_slot < place.slots, 8 * j + i,
            float4{sum(0, j, i) * multipliers[0] + bias.x, sum(0, j, 2 + i) * multipliers[1] + bias.y,
                   sum(1, j, i) * multipliers[0] + bias.z, sum(1, j, 2 + i) * multipliers[1] + bias.w});
    }
  };
  if (product.gated) {
    for_each_slot([&](bool live, int slot, float4 y) {
      store_if<4>(live, output + slot * stride,
                  pack(apply_gate(activation, y.x, y.y), apply_gate(activation, y.z, y.w)));
    });
  } else if (product.plain && row + 4 <= product.rows && (reinterpret_cast<uintptr_t>(output) | stride) % 8 == 0) {
    for_each_slot([&](bool live, int slot, float4 y) {
      store_if<8>(live, output + slot * stride, pack(y.x, y.y), pack(y.z, y.w));
    });
  } else {
    for_each_slot([&](bool live, int slot, float4 y) {
      store_general(product, live, place.first_slot + own_slot + slot, row, {y.x, y.y, y.z, y.w});
    });
  }
}

}  // namespace blockscale::cuda
