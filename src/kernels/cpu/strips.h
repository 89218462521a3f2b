// How the CPU's quantizers divide a matrix: among threads by rows, and each row into strips that stay in L1.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/math.h"
#include "base/parallel.h"
#include "formats/ieee_scope.h"

namespace blockscale::cpu {

// Up to kMaxCols columns of one row, in whole blocks.
struct Strip {
  static constexpr int kMaxCols = 512;

  int64_t row;
  int64_t col;
  int cols;
};

template <class Visit>
void for_each_strip_of_row(int64_t row, int64_t cols, Visit visit) {
  for (int64_t col = 0; col < cols; col += Strip::kMaxCols) {
    visit(Strip{row, col, static_cast<int>(std::min<int64_t>(Strip::kMaxCols, cols - col))});
  }
}

// Calls visit(strip) under IEEE arithmetic.
template <class Visit>
void for_each_strip(int64_t rows, int64_t cols, Visit visit) {
  if (cols == 0) return;
  constexpr int64_t kElementsPerTask = 1 << 16;
  const int64_t rows_per_task = ceil_div(kElementsPerTask, cols);
  parallel_for(ceil_div(rows, rows_per_task), [&](int64_t task, int) {
    const IeeeScope ieee;
    for (int64_t row = task * rows_per_task; row < std::min(rows, (task + 1) * rows_per_task); ++row) {
      for_each_strip_of_row(row, cols, visit);
    }
  });
}

}  // namespace blockscale::cpu
