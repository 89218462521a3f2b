#include "ops/scaled_output.h"

#include "base/error.h"
#include "ops/oriented_operand.h"

namespace blockscale {

void check_scaled_shape(const ScaledOutput& scaled, int64_t m, int64_t n) {
  const OutputMatrix& matrix = scaled.matrix;
  check_oriented_shape(matrix, "scaled_output");
  if (matrix.rows != m || matrix.cols != n) {
    fail(Status::kInvalidArgument, "scaled_output is [{}, {}], but the product is [{}, {}]", matrix.rows, matrix.cols,
         m, n);
  }
  check_recipe(scaled.recipe, matrix.format);
  check_global_scale_sense(scaled.recipe, matrix.global_scale, matrix.global_scale_divides);
}

QuantizeArgs checked_quantizing(ScaledOutput scaled, const PlainOutput& plain, const Operand& workspace,
                                const Device& device, void* stream) {
  OutputMatrix& matrix = scaled.matrix;
  const auto [codes, scales, global_scale] = check_oriented(
      matrix, {"scaled_output", "scaled_output.codes", "scaled_output.scales", "scaled_output.global_scale"});
  const Operand output("output", plain.data, dtype_bytes(plain.dtype), matrix.rows, matrix.cols, plain.stride);
  codes.check_apart_from({scales, global_scale, output, workspace});
  scales.check_apart_from({global_scale, output, workspace});
  global_scale.check_apart_from({output, workspace});
  if (device.is_cpu() && matrix.global_scale != nullptr) check_given_global_scale(*matrix.global_scale);
  return {.format = matrix.format,
          .recipe = scaled.recipe,
          .dtype = plain.dtype,
          .rows = matrix.rows,
          .cols = matrix.cols,
          .input = plain.data,
          .input_stride = plain.stride,
          .codes = matrix.codes,
          .codes_stride_bytes = matrix.codes_stride_bytes,
          .scales = matrix.scales,
          .scales_stride_bytes = matrix.scales_stride_bytes,
          .scale_layout = matrix.scale_layout,
          .global_scale = const_cast<float*>(matrix.global_scale),
          .stream = stream};
}

}  // namespace blockscale
