// From FP4 weights to the E4M3 fragments of a k32 step, in nine or ten instructions for 8 weights.
#pragma once

#include <type_traits>

#include "kernels/cuda/common/ptx.cuh"
#include "kernels/sm90/fp8_layout.h"

namespace blockscale::sm90::fp8 {

// NVFP4's magnitudes under each level of scale. It has every byte, since rows past the last band decode stale ones.
struct MagnitudeTable {
  std::array<cuda::rounded::Magnitudes, 256> levels;

  static constexpr MagnitudeTable make() {
    MagnitudeTable table{};
    for (int level = 0; level < 256; ++level) table.levels[level] = cuda::rounded::e4m3_magnitudes(level);
    return table;
  }

  // Every thread of the CTA calls this.
  __device__ void fill() {
    static constexpr MagnitudeTable kTable = make();
    if (threadIdx.x < 256) levels[threadIdx.x] = kTable.levels[threadIdx.x];
  }
};

struct NoTable {
  __device__ static void fill() {}
};

template <bool kNeeded>
using MagnitudeTableIf = std::conditional_t<kNeeded, MagnitudeTable, NoTable>;

// What one thread holds of one chunk: its share of kPairs adjacent pairs of rows.
template <Format kFormat, int kPairs>
struct PackedChunk {
  static constexpr bool kRounds = kFormat == Format::kNvfp4;
  uint32_t codes[kPairs][4];
  uint32_t scales[kPairs];            // MXFP4 has these.
  uint32_t magnitudes[kPairs][2][2];  // NVFP4 has these.

  // From shared memory. `table` is the address of a MagnitudeTable.
  __device__ void load(uint32_t chunk, int first_pair, uint32_t table) {
    const auto t = static_cast<int>(threadIdx.x % 4);
    if constexpr (kRounds) {
      cuda::load_shared<1>(scales, chunk + cuda::rounded::scale_offset(first_pair / 2 * 4, t));
    } else {
      cuda::load_shared<kPairs>(scales, chunk + scales_offset(kFormat, first_pair));
      // The spare chunk of a line may be an odd row's. Its raw scales could decode to NaN, which zeros do not cancel.
#pragma unroll
      for (uint32_t& four : scales) four &= 0x0F0F0F0F;
    }
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair)
      cuda::load_shared<4>(codes[pair], chunk + codes_offset(first_pair + pair, t));
    if constexpr (kRounds) {
#pragma unroll
      for (int row = 0; row < 2 * kPairs; ++row) {
        // One instruction picks the level's byte, multiplies it by 8, and adds the table's address.
        const uint32_t picks_byte = 8U << 8 * (kPairs == 1 ? first_pair % 2 * 2 + row : row);
        cuda::load_shared<2>(magnitudes[row / 2][row % 2], __dp4a(scales[0], picks_byte, table));
      }
    }
  }

  __device__ void decode(int pair, int step, cuda::Fragment& fragment) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const cuda::rounded::Magnitudes table =
          kRounds ? cuda::rounded::Magnitudes{magnitudes[pair][row][0], magnitudes[pair][row][1]}
                  : magnitudes_under(__byte_perm(scales[pair], 0, 0x4440 + scale_byte_index(row, step)));
      const auto words = cuda::rounded::decode_e4m3(codes[pair][2 * step + row], table);
      fragment[row] = words[0];
      fragment[2 + row] = words[1];
    }
  }
};

}  // namespace blockscale::sm90::fp8
