// MXFP4 weights for the FP8 tensor cores. A kernel folds each block's scale into its elements by table, which gives
// E4M3 exactly while the scale lies within 11 binades of its row's largest. docs/internals/layouts.md draws the layout.
//
// One group is each row's multiplier, the biases, then bands of chunks with the geometry of band_layout.h. An MMA's
// line takes two chunks, so a band with an odd count reads one of the next, and the last band has a spare.
#pragma once

#include "kernels/cuda/weights/rounded_layout.h"

namespace blockscale::sm90::fp8 {

using namespace cuda::bands;

inline constexpr int kChunkBytes = chunk_bytes(Format::kMxfp4);
inline constexpr int kDepth = 11;  // A stored scale is 0 to this, and the row's largest is this.
// Under that scale, a decoded weight is its element times 2 to this power.
inline constexpr int kGain = 6;

constexpr int64_t biases_offset(int64_t rows) { return round_up(rows, kBandRows) * int64_t{sizeof(float)}; }
constexpr int64_t first_band_offset(int64_t rows, bool has_bias) { return biases_offset(rows) * (has_bias ? 2 : 1); }
constexpr OddRowOffsets odd_row_offsets(const GroupShape& shape) {
  const int64_t first_band = first_band_offset(shape.rows, shape.has_bias);
  const int64_t chunks = ceil_div(shape.k, kChunkK);
  return {biases_offset(shape.rows), first_band,
          first_band + (ceil_div(shape.rows, kBandRows) * chunks + chunks % 2) * kChunkBytes};
}

// Words are those of rounded_layout.h, but in K's own order: thread t's word for a row's block holds k = 4t to 4t + 3,
// then k = 4t + 16 to 4t + 19.
using cuda::rounded::code_in;
using cuda::rounded::placed;
using cuda::rounded::word_offset;
constexpr int word_k(int t, int value) { return value / 4 * 16 + 4 * t + value % 4; }

// Under a stored scale of 0, the low word has 1.5, 1, 0.5 and 0.
constexpr cuda::rounded::Magnitudes magnitudes_under(uint32_t scale) {
  return {0x14100800 + scale * 0x08080800, 0x24201C18 + scale * 0x08080808};
}

// A word's eight weights as E4M3.
BLOCKSCALE_HOST_DEVICE inline std::array<uint32_t, 2> decode_word(uint32_t word, uint32_t scale) {
  return cuda::rounded::decode_e4m3(word, magnitudes_under(scale));
}

extern const Packing kPacking;
extern const Packing kPackingWithOddRows;

}  // namespace blockscale::sm90::fp8
