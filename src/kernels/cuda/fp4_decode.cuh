// From packed weights to an MMA's A fragments, in 13 instructions for 8 weights.
#pragma once

#include "kernels/cuda/fp4_layout.h"
#include "kernels/cuda/ptx.cuh"

namespace blockscale::cuda::fp4 {

// What one thread holds of one chunk: its share of kPairs adjacent pairs of rows.
template <Format kFormat, DType kType, int kPairs>
struct PackedChunk {
  static constexpr int kScaleWords = pair_scale_bytes(kFormat) / 4;
  uint32_t codes[kPairs][kChunkSteps];
  uint32_t scales[kPairs * kScaleWords];

  // From shared memory.
  __device__ void load(uint32_t chunk, int first_pair) {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      load_shared<kChunkSteps>(codes[pair], chunk + codes_offset(first_pair + pair, static_cast<int>(threadIdx.x % 4)));
    }
    load_shared<kPairs * kScaleWords>(scales, chunk + scales_offset(kFormat, first_pair));
  }

  __device__ void decode(int pair, int step, Fragment& fragment) const {
    const int block = step * 16 / block_size(kFormat);
    const uint32_t factors = spread_scales<kFormat, kType>(scales[pair * kScaleWords + block / 2], block % 2);
    const auto elements = spread_codes<kType>(codes[pair][step]);
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = multiply_pair<kType>(elements[i], factors, i % 2);
  }
};

}  // namespace blockscale::cuda::fp4
