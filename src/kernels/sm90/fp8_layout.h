// MXFP4 weights for the FP8 tensor cores. A kernel folds each block's scale into its elements by table, which gives
// E4M3 exactly while the scale lies within 11 binades of its row's largest. docs/internals/layouts.md draws the layout.
//
// One group is each row's multiplier, the biases, then bands of chunks with the geometry of band_layout.h. An MMA's
// line takes two chunks, so a band with an odd count reads one of the next, and the last band has a spare.
#pragma once

#include "kernels/cuda/weights/band_layout.h"

namespace blockscale::sm90::fp8 {

using namespace cuda::bands;

inline constexpr int kChunkBytes = chunk_bytes(Format::kMxfp4);
inline constexpr int kDepth = 11;  // A stored scale is 0 to this, and the row's largest is this.
// Under that scale, a decoded weight is its element times 2 to this power.
inline constexpr int kGain = 6;

constexpr int64_t biases_offset(int64_t rows) { return round_up(rows, kBandRows) * int64_t{sizeof(float)}; }
constexpr int64_t first_band_offset(int64_t rows, bool has_bias) { return biases_offset(rows) * (has_bias ? 2 : 1); }

// Thread t's word for a row's block holds k = 4t to 4t + 3, then k = 4t + 16 to 4t + 19. Nibble j has value j's
// magnitude. The signs of the first four are each byte's bit 7, and those of the others its bit 3.
constexpr int word_offset(int row, int block, int t) { return codes_offset(row / 2, t) + (2 * block + row % 2) * 4; }
constexpr int word_k(int t, int value) { return value / 4 * 16 + 4 * t + value % 4; }
constexpr int sign_bit(int value) { return value % 4 * 8 + (value < 4 ? 7 : 3); }

// Each of the low four nibbles of `picks`, all below 8, chooses a byte of the table.
BLOCKSCALE_HOST_DEVICE inline uint32_t look_up(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t bytes = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(picks));
#else
  for (int i = 0; i < 4; ++i) bytes |= ((uint64_t{high} << 32 | low) >> 8 * (picks >> 4 * i & 7) & 0xFF) << 8 * i;
#endif
  return bytes;
}

// A word's eight weights as E4M3, in nine instructions.
BLOCKSCALE_HOST_DEVICE inline std::array<uint32_t, 2> decode_word(uint32_t word, uint32_t scale) {
  constexpr uint32_t kSigns = 0x80808080;
  const uint32_t low = 0x14100800 + scale * 0x08080800;  // 1.5, 1, 0.5 and 0.
  const uint32_t high = 0x24201C18 + scale * 0x08080808;
  const uint32_t picks = word & 0x77777777;
  return {look_up(low, high, picks) | (word & kSigns), look_up(low, high, picks >> 16) | (word * 16 & kSigns)};
}

extern const Packing kPacking;

}  // namespace blockscale::sm90::fp8
