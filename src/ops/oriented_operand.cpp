#include "ops/oriented_operand.h"

#include "arch/buffer.h"
#include "base/checked.h"
#include "base/limits.h"

namespace blockscale {

template <class Matrix>
void check_oriented_shape(const Matrix& matrix, std::string_view name) {
  try {
    check_matrix_shape(view_as<ScaledMatrix>(matrix));
  } catch (const Error& error) {
    fail(error.status(), "{}.{}", name, error.what());
  }
  if (matrix.columnwise && is_fp4(matrix.format)) {
    fail(Status::kUnsupported, "{} is {}, but only MXFP8 can have its blocks down columns", name,
         name_of(matrix.format));
  }
  if (!has_global_scale(matrix.format) && matrix.global_scale.address != nullptr) {
    fail(Status::kInvalidArgument, "{} is {}, which has no global scale, so its global_scale must be null", name,
         name_of(matrix.format));
  }
}

template <class Matrix>
OrientedOperand check_oriented(Matrix& matrix, const MatrixNames& names, int64_t codes_alignment_bytes) {
  check_oriented_shape(matrix, names.matrix);
  const int64_t scale_rows = matrix.columnwise ? matrix.blocks() : matrix.rows;
  const int64_t scale_cols = matrix.columnwise ? matrix.cols : matrix.blocks();
  const OrientedOperand operand{
      Operand(names.codes, matrix.codes, 1, matrix.rows, code_bytes(matrix.format, matrix.cols),
              matrix.codes_stride_bytes, codes_alignment_bytes),
      matrix.scale_layout == ScaleLayout::kLinear
          ? Operand(names.scales, matrix.scales, 1, scale_rows, scale_cols, matrix.scales_stride_bytes)
          : Operand(names.scales, matrix.scales, 1, 1,
                    scale_bytes(matrix.scale_layout, matrix.lines(), matrix.blocks())),
      Operand(names.global_scale, matrix.global_scale.address, sizeof(float), 1,
              matrix.global_scale.address != nullptr ? 1 : 0)};
  matrix.codes_stride_bytes = operand.codes.stride();
  matrix.scales_stride_bytes = operand.scales.stride();
  return operand;
}

template void check_oriented_shape(const InputMatrix&, std::string_view);
template void check_oriented_shape(const OutputMatrix&, std::string_view);
template OrientedOperand check_oriented(InputMatrix&, const MatrixNames&, int64_t);
template OrientedOperand check_oriented(OutputMatrix&, const MatrixNames&, int64_t);

Operand check_workspace(const void* workspace, int64_t bytes, int64_t needed_bytes, std::string_view query) {
  if (bytes < needed_bytes) {
    fail(Status::kInvalidArgument, "workspace_bytes is {}, but this call needs {}; {} gives the size", bytes,
         needed_bytes, query);
  }
  return {"workspace", workspace, 1, 1, needed_bytes, 0, kBufferAlignment};
}

}  // namespace blockscale
