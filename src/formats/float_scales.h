// FP8's float scales as checkpoints and callers hold them: one for each tile of the matrix.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/math.h"
#include "formats/format.h"

namespace blockscale {

// Tiles at the matrix's edges may be cut short. One that is as wide as the matrix scales whole rows.
struct ScaleTile {
  int64_t rows = 1;
  int64_t cols = block_size(Format::kFp8);

  bool operator==(const ScaleTile&) const = default;
  constexpr int64_t count(int64_t matrix_rows, int64_t matrix_cols) const {
    return ceil_div(matrix_rows, rows) * ceil_div(matrix_cols, cols);
  }
};

// Writes one scale for each block of a row that is `cols` long. scale_at(i) is that of the row's i-th tile.
template <class ScaleAt, class Scale>
void repeat_for_blocks(const ScaleTile& tile, int64_t cols, ScaleAt scale_at, Scale* blocks) {
  constexpr int64_t kBlock = block_size(Format::kFp8);
  for (int64_t col = 0; col < cols; col += tile.cols) {
    std::fill_n(blocks + col / kBlock, std::min(tile.cols, cols - col) / kBlock, scale_at(col / tile.cols));
  }
}

}  // namespace blockscale
