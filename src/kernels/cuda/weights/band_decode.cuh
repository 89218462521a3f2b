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
    if constexpr (!has_float_scales(kFormat))
      load_shared<kPairs * kScaleWords>(scales, chunk + scales_offset(kFormat, first_pair));
  }

  __device__ void decode(int pair, int step, Fragment& fragment) const {
    const int block = step * 16 / block_size(kFormat);
    const uint32_t factors = has_float_scales(kFormat)
                                 ? fp8_gain(kType)
                                 : spread_scales<kFormat, kType>(scales[pair * kScaleWords + block / 2], block % 2);
    const auto elements = spread_step<kFormat, kType>(codes[pair][step], codes[pair][kWords - kChunkSteps + step]);
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = multiply_pair<kType>(elements[i], factors, i % 2);
  }
};

// A thread's accumulators count in units of the current tile's float scale, so the MMAs can go on adding bare elements
// to them. They are multiplied only where the scale changes, and once at the end.
struct TileUnits {
  float even = 1;
  float odd = 1;

  // From a chunk in shared memory.
  __device__ static TileUnits load(uint32_t chunk, int pair, int block) {
    uint32_t words[2];
    load_shared<2>(words, chunk + tile_scales_offset(pair, block));
    return {__uint_as_float(words[0]), __uint_as_float(words[1])};
  }

  // If the units change, calls multiply(even, odd) with what the accumulators of those rows must be multiplied by.
  template <class Multiply>
  __device__ __forceinline__ void change_to(const TileUnits& next, Multiply multiply) {
    if (next.even != even || next.odd != odd) multiply(__fdividef(even, next.even), __fdividef(odd, next.odd));
    *this = next;
  }
};

}  // namespace blockscale::cuda::bands
