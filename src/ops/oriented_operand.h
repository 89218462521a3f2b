// The checks of a matrix whose blocks lie along rows or down columns.
#pragma once

#include <string_view>

#include "formats/matrix.h"
#include "ops/operand.h"

namespace blockscale {

// For messages: the matrix, and its three arrays.
struct MatrixNames {
  std::string_view matrix;
  std::string_view codes;
  std::string_view scales;
  std::string_view global_scale;
};

struct OrientedOperand {
  Operand codes;
  Operand scales;
  Operand global_scale;
};

template <class Matrix>
void check_oriented_shape(const Matrix& matrix, std::string_view name);

// Also makes the strides explicit.
template <class Matrix>
OrientedOperand check_oriented(Matrix& matrix, const MatrixNames& names, int64_t codes_alignment_bytes = 1);

// Fails if it is smaller than `needed_bytes`, which `query` gives.
Operand check_workspace(const void* workspace, int64_t bytes, int64_t needed_bytes, std::string_view query);

}  // namespace blockscale
