// Views of block-scaled weights as checkpoints hold them. They own nothing but biases.
#pragma once

#include <cstdint>
#include <vector>

#include "formats/format.h"

namespace blockscale {

// Kept as stored: a divisor's reciprocal would round.
struct GlobalScale {
  float value = 1;
  bool divides = false;

  constexpr double multiplier() const { return divides ? 1.0 / value : value; }
};

// [rows, cols] with blocks along a row. No pointer need be aligned.
struct ScaledMatrix {
  Format format = Format::kNvfp4;
  int64_t rows = 0;
  int64_t cols = 0;
  const uint8_t* codes = nullptr;
  int64_t codes_stride_bytes = 0;
  const uint8_t* scales = nullptr;
  int64_t scales_stride_bytes = 0;  // Linear layout only.
  ScaleLayout scale_layout = ScaleLayout::kLinear;
  GlobalScale global_scale;

  constexpr int64_t blocks_per_row() const { return cols / block_size(format); }
  constexpr const uint8_t* row_codes(int64_t row) const { return codes + row * codes_stride_bytes; }
  constexpr int64_t scale_offset(int64_t row, int64_t block) const {
    return blockscale::scale_offset(scale_layout, scales_stride_bytes, row, block, blocks_per_row());
  }
  constexpr uint8_t scale_byte(int64_t row, int64_t block) const { return scales[scale_offset(row, block)]; }
};

// y = x * weight^T + bias
struct Linear {
  ScaledMatrix weight;
  std::vector<float> bias;  // [weight.rows], or empty.
};

struct Expert {
  Linear gate;
  Linear up;
  Linear down;
};

}  // namespace blockscale
