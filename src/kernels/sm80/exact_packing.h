// The exact kernel's layout: the checkpoint's own bytes, so it holds any code and any scale.
#pragma once

#include "kernels/packing.h"

namespace blockscale::sm80 {

// One group: the multipliers of the even and the odd rows, the biases, the codes, the scales.
struct ExactLayout {
  Format format;
  int64_t rows;
  int64_t k;
  bool has_bias;

  static constexpr int64_t kBiasOffset = 2 * sizeof(double);

  constexpr int64_t codes_offset(int64_t row) const {
    return kBiasOffset + (has_bias ? rows * int64_t{sizeof(float)} : 0) + row * code_bytes(format, k);
  }
  constexpr int64_t scales_offset(int64_t row) const { return codes_offset(rows) + row * (k / block_size(format)); }
  constexpr int64_t bytes() const { return round_up(scales_offset(rows), 128); }
};

extern const Packing kExactPacking;

}  // namespace blockscale::sm80
