// The walk over mma.sync accumulators that the portable and the Blackwell kernels share.
#pragma once

#include "kernels/cuda/moe/epilogue.cuh"
#include "kernels/cuda/weights/band_layout.h"

namespace blockscale::cuda {

struct FragmentPlace {
  const std::byte* group;  // It starts with a bands::Header and the biases.
  int row;                 // This thread's four rows start here.
  int first_slot;
  int slots;  // This many slots exist, from the first on.
};

// A thread has two adjacent pairs of rows, of slots 8j + 2t and 8j + 2t + 1. acc(pair, j, i) is register i of an MMA's
// result.
template <int kSlots, DType kType, class Accumulator>
__device__ __forceinline__ void store_fragment_tile(const GemmParams& product, const FragmentPlace& place,
                                                    Accumulator acc) {
  constexpr EpilogueTraits kTraits{.rows = 4, .type = kType, .activates = true, .quantizes = false};
  const int row = place.row;
  if (row >= product.rows) return;
  const auto own_slot = static_cast<int>(threadIdx.x % 4 * 2);
  const auto multipliers = reinterpret_cast<const bands::Header*>(place.group)->multipliers;
  const float4 bias =
      product.has_bias ? reinterpret_cast<const float4*>(place.group + bands::kHeaderBytes)[row / 4] : float4{};
  const int64_t stride = product.output_stride_bytes;
  std::byte* const output = product.output + (place.first_slot + own_slot) * stride;
  const bool takes_vectors = product.epilogue.kind == OutputKind::k16Bit && row + 4 <= product.rows &&
                             (reinterpret_cast<uintptr_t>(product.output) | stride) % 8 == 0;
  run_epilogue<kTraits>(product, place.group, row, takes_vectors, [&](int offset, auto store) {
#pragma unroll
    for (int index = 0; index < kSlots / 4; ++index) {
      const int j = index / 2;
      const int i = index % 2;
      const float values[4]{acc(0, j, i) * multipliers[0] + bias.x, acc(0, j, 2 + i) * multipliers[1] + bias.y,
                            acc(1, j, i) * multipliers[0] + bias.z, acc(1, j, 2 + i) * multipliers[1] + bias.w};
      store(8 * j + i + own_slot < place.slots, output + offset + (8 * j + i) * stride, values,
            place.first_slot + own_slot + 8 * j + i);
    }
  });
}

}  // namespace blockscale::cuda
