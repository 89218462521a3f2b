// Block-scaled matrices as tensors of codes and scales.
#pragma once

#include "tensors.h"

namespace blockscale::shim {

// Codes [..., bytes] and their scales, as bytes or in PyTorch's own types, checked against each other. Tiled scales
// may have any shape. `view` points into the tensors, or into copies that this holds.
struct Matrix {
  Matrix(const Tensor& code_tensor, const Tensor& scale_tensor, int64_t format, bool tiled);

  // Uninitialised bytes for the values of `input`. Tiled scales are flat.
  static Matrix like(const Tensor& input, int64_t format, bool tiled);

  // One float32 on the matrix's device. Only NVFP4 has one.
  void set_global_scale(const Tensor& scale, bool divides);

  Rows codes;
  Rows scales;
  std::optional<Tensor> global_scale;
  blockscale_matrix view{.size = sizeof(blockscale_matrix)};

 private:
  Matrix(Rows new_codes, Rows new_scales, const blockscale_matrix& shape);
};

// MXFP8 codes [..., cols] with blocks down the columns of all their rows.
struct ColumnMatrix {
  ColumnMatrix(const Tensor& code_tensor, const Tensor& scale_tensor, int64_t format, bool tiled);

  static Shape scale_shape(const Rows& rows, bool tiled);

  Rows codes;
  Tensor scales;
  blockscale_matrix view{};
};

}  // namespace blockscale::shim
