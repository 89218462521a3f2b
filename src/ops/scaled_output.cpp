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
  check_global_scale_sense(scaled.recipe, matrix.global_scale);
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
  if (device.is_cpu() && matrix.global_scale.address != nullptr) check_given_global_scale(*matrix.global_scale.address);
  return {.output = matrix,
          .recipe = scaled.recipe,
          .dtype = plain.dtype,
          .input = plain.data,
          .input_stride = plain.stride,
          .stream = stream};
}

}  // namespace blockscale
