// The CPU's packed weights: one layout for every instruction set and batch size.
//
// A group is cut into slabs of 64 rows. A slab holds its blocks in order of K, so it is read as one sequential stream,
// and inside a block the rows lie side by side, so a vector lane is a row and no sum ever crosses lanes:
//
//   block = scale[row], then unit[0][row], unit[1][row], ...    a unit is 8 FP4 codes (4 bytes), or one FP8 code
//   group = slab, slab, ..., a narrower last slab if 64 does not divide the rows, Multipliers, bias[row]
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/math.h"
#include "kernels/packing.h"

namespace blockscale::cpu {

inline constexpr int64_t kSlabRows = 64;

constexpr int64_t unit_bytes(Format format) { return is_fp4(format) ? 4 : 1; }
constexpr int64_t unit_codes(Format format) { return is_fp4(format) ? 8 : 1; }
constexpr int64_t block_units(Format format) { return block_size(format) / unit_codes(format); }

// In a slab of `width` rows: where a unit starts within its block, and the size of a block.
constexpr int64_t unit_offset(Format format, int64_t width, int64_t unit, int64_t row) {
  return width * bytes_per_scale(format) + (unit * width + row) * unit_bytes(format);
}
constexpr int64_t block_bytes(Format format, int64_t width) {
  return unit_offset(format, width, block_units(format), 0);
}

// The global scales of the even and the odd rows. Doubles, so that a divisor's reciprocal costs no accuracy.
using Multipliers = std::array<double, 2>;

struct GroupLayout {
  GroupShape shape;

  constexpr int64_t blocks() const { return shape.k / block_size(shape.format); }
  constexpr int64_t row_bytes() const { return blocks() * block_bytes(shape.format, 1); }
  constexpr int64_t slabs() const { return ceil_div(shape.rows, kSlabRows); }
  constexpr int64_t slab_width(int64_t slab) const {
    return slab + 1 < slabs() ? kSlabRows : shape.rows - slab * kSlabRows;
  }
  constexpr int64_t block_offset(int64_t slab, int64_t block) const {
    return slab * kSlabRows * row_bytes() + block * block_bytes(shape.format, slab_width(slab));
  }
  constexpr int64_t multipliers_offset() const { return round_up(shape.rows * row_bytes(), int64_t{sizeof(double)}); }
  constexpr int64_t bias_offset() const { return multipliers_offset() + int64_t{sizeof(Multipliers)}; }
  constexpr int64_t bytes() const {
    return round_up(bias_offset() + (shape.has_bias ? shape.rows * int64_t{sizeof(float)} : 0), 128);
  }
};

extern const Packing kSlabPacking;

}  // namespace blockscale::cpu
