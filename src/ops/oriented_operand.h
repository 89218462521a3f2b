// The checks of a matrix whose blocks lie along rows or down columns.
#pragma once

#include <string_view>

#include "formats/oriented_matrix.h"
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

template <class Byte>
void check_oriented_shape(const OrientedMatrix<Byte>& matrix, std::string_view name);

// Also makes the strides explicit.
template <class Byte>
OrientedOperand check_oriented(OrientedMatrix<Byte>& matrix, const MatrixNames& names,
                               int64_t codes_alignment_bytes = 1);

// Fails if it is smaller than `needed_bytes`, which `query` gives.
Operand check_workspace(const void* workspace, int64_t bytes, int64_t needed_bytes, std::string_view query);

}  // namespace blockscale
