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

// What a thread's four rows are multiplied by, and what is then added to them.
struct FragmentTerms {
  std::array<float, 2> multipliers;  // These are for the even rows and the odd.
  float4 bias;

  __device__ static FragmentTerms load(const GemmParams& product, const std::byte* group, int row) {
    return {reinterpret_cast<const bands::Header*>(group)->multipliers,
            product.has_bias ? reinterpret_cast<const float4*>(group + bands::kHeaderBytes)[row / 4] : float4{}};
  }

  // A thread has two adjacent pairs of rows, of slots 8j + 2t and 8j + 2t + 1. acc(pair, j, i) is register i of an
  // MMA's result.
  template <class Accumulator>
  __device__ __forceinline__ void apply(Accumulator acc, int j, int i, float (&values)[4]) const {
    values[0] = acc(0, j, i) * multipliers[0] + bias.x;
    values[1] = acc(0, j, 2 + i) * multipliers[1] + bias.y;
    values[2] = acc(1, j, i) * multipliers[0] + bias.z;
    values[3] = acc(1, j, 2 + i) * multipliers[1] + bias.w;
  }
};

// terms() is called only if the thread's rows exist.
template <int kSlots, DType kType, class Terms, class Accumulator>
__device__ __forceinline__ void store_fragment_tile(const GemmParams& product, const FragmentPlace& place, Terms terms,
                                                    Accumulator acc) {
  constexpr EpilogueTraits kTraits{.rows = 4, .type = kType, .activates = true, .quantizes = false};
  const int row = place.row;
  if (row >= product.rows) return;
  const auto own_slot = static_cast<int>(threadIdx.x % 4 * 2);
  const FragmentTerms own_terms = terms();
  const int64_t stride = product.output_stride_bytes;
  std::byte* const output = product.output + (place.first_slot + own_slot) * stride;
  const bool takes_vectors = product.epilogue.kind == OutputKind::k16Bit && row + 4 <= product.rows &&
                             (reinterpret_cast<uintptr_t>(product.output) | stride) % 8 == 0;
  run_epilogue<kTraits>(product, place.group, row, takes_vectors, [&](int offset, auto store) {
#pragma unroll
    for (int index = 0; index < kSlots / 4; ++index) {
      const int j = index / 2;
      const int i = index % 2;
      float values[4];
      own_terms.apply(acc, j, i, values);
      store(8 * j + i + own_slot < place.slots, output + offset + (8 * j + i) * stride, values,
            place.first_slot + own_slot + 8 * j + i);
    }
  });
}

template <int kSlots, DType kType, class Accumulator>
__device__ __forceinline__ void store_fragment_tile(const GemmParams& product, const FragmentPlace& place,
                                                    Accumulator acc) {
  store_fragment_tile<kSlots, kType>(
      product, place, [&] { return FragmentTerms::load(product, place.group, place.row); }, acc);
}

}  // namespace blockscale::cuda
