// From packed weights to an MMA's A fragments, in 13 instructions for 8 FP4 weights.
#pragma once

#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/weights/band_layout.h"

namespace blockscale::cuda::bands {

// What one thread holds of one chunk: its share of kPairs adjacent pairs of rows.
template <Format kFormat, DType kType, int kPairs>
struct PackedChunk {
  static constexpr int kScaleWords = pair_scale_bytes(kFormat) / 4;
  static constexpr int kWords = planes(kFormat) * kChunkSteps;
  uint32_t codes[kPairs][kWords];
  uint32_t scales[kPairs * kScaleWords];

  // From shared memory.
  __device__ void load(uint32_t chunk, int first_pair) {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const uint32_t own = chunk + codes_offset(first_pair + pair, static_cast<int>(threadIdx.x % 4));
      load_shared<kChunkSteps>(codes[pair], own);
      if constexpr (!is_fp4(kFormat)) load_shared<kChunkSteps>(codes[pair] + kChunkSteps, own + kPlaneBytes);
    }
    load_shared<kPairs * kScaleWords>(scales, chunk + scales_offset(kFormat, first_pair));
  }

  __device__ void decode(int pair, int step, Fragment& fragment) const {
    const int block = step * 16 / block_size(kFormat);
    const uint32_t factors = spread_scales<kFormat, kType>(scales[pair * kScaleWords + block / 2], block % 2);
    const auto elements = spread_step<kFormat, kType>(codes[pair][step], codes[pair][kWords - kChunkSteps + step]);
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = multiply_pair<kType>(elements[i], factors, i % 2);
  }
};

}  // namespace blockscale::cuda::bands
