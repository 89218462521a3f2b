// Packed weights for the block-scaled MMAs: the checkpoint's own codes and scales, in the order in which they are read.
//
// One group (expert) is a header, the biases, the codes, and the scales. Both go [128 rows][128 k], padded with zeros.
#pragma once

#include "kernels/blackwell/operands.h"
#include "kernels/packing.h"

namespace blockscale::blackwell {

struct TileLayout {
  Format format;
  int64_t rows;
  int64_t k;
  bool has_bias;

  // An MMA gives a thread lines g, g + 8, g + 16 and g + 24 of 32. These are four adjacent rows.
  static constexpr int64_t line_of(int64_t row) { return row % kTaskRows / 32 * 32 + row % 4 * 8 + row % 32 / 4; }

  constexpr int64_t chunks() const { return ceil_div(k, kScaledK); }
  constexpr int64_t tiles() const { return ceil_div(rows, kTaskRows) * chunks(); }
  constexpr int64_t line_bytes() const { return code_bytes(format, kScaledK); }
  constexpr int64_t codes_offset(int64_t tile) const {
    const int64_t bias_bytes = has_bias ? round_up(rows, kTaskRows) * int64_t{sizeof(float)} : 0;
    return cuda::bands::kHeaderBytes + bias_bytes + tile * kTaskRows * line_bytes();
  }
  constexpr int64_t scales_offset(int64_t tile) const {
    return codes_offset(tiles()) + tile * scale_tiles_of(format) * kScaleTileBytes;
  }
  constexpr int64_t bytes() const { return scales_offset(tiles()); }
};

extern const Packing kTilePacking;

}  // namespace blockscale::blackwell
