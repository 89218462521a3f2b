#include "ops/quantize.h"

#include <algorithm>

#include "formats/ieee_scope.h"
#include "ops/launch.h"
#include "ops/operand.h"

namespace blockscale {
namespace {

struct MatrixOperands {
  Operand codes;
  Operand scales;
  Operand global_scale;
};

MatrixOperands check_matrix(const ScaledMatrix& matrix, const float* global_scale) {
  check_matrix_shape(matrix);
  const ScaleLayout layout = matrix.scale_layout;
  const int64_t blocks = matrix.blocks_per_row();
  return {
      Operand("codes", matrix.codes, 1, matrix.rows, code_bytes(matrix.format, matrix.cols), matrix.codes_stride_bytes),
      layout == ScaleLayout::kLinear
          ? Operand("scales", matrix.scales, 1, matrix.rows, blocks, matrix.scales_stride_bytes)
          : Operand("scales", matrix.scales, 1, 1, scale_bytes(layout, matrix.rows, blocks)),
      Operand("global_scale", global_scale, sizeof(float), 1, global_scale != nullptr ? 1 : 0)};
}

}  // namespace

void check_recipe(Recipe recipe, Format format) {
  if (std::ranges::find(kRecipes, recipe) == kRecipes.end()) {
    fail(Status::kInvalidArgument, "recipe is {}, which is no recipe; one must be chosen", static_cast<int>(recipe));
  }
  const bool nvfp4 = format == Format::kNvfp4;
  if (is_nvfp4_recipe(recipe) != nvfp4) {
    fail(Status::kInvalidArgument, "recipe '{}' is for {}, but the format is {}", name_of(recipe),
         nvfp4 ? "the MX formats" : "nvfp4", name_of(format));
  }
}

void check_global_scale_sense(Recipe recipe, const float* global_scale, bool divides) {
  if (global_scale != nullptr && divides != global_scale_divides(recipe)) {
    fail(Status::kInvalidArgument, "global_scale_divides is {:d}, but the global scale of recipe '{}' {}", divides,
         name_of(recipe), divides ? "multiplies" : "divides");
  }
}

void check_given_global_scale(float scale) {
  const IeeeScope ieee;
  if (!is_finite(scale) || scale <= 0) {
    fail(Status::kInvalidArgument,
         "global_scale is {}, but must be positive and finite; compute_global_scale fills it in", scale);
  }
}

void quantize(const Device& device, const QuantizeArgs& args, std::string_view forced_kernel) {
  const auto [codes, scales, global_scale] = check_matrix({.format = args.format,
                                                           .rows = args.rows,
                                                           .cols = args.cols,
                                                           .codes = args.codes,
                                                           .codes_stride_bytes = args.codes_stride_bytes,
                                                           .scales = args.scales,
                                                           .scales_stride_bytes = args.scales_stride_bytes,
                                                           .scale_layout = args.scale_layout},
                                                          args.global_scale);
  check_float(args.dtype, "dtype");
  check_recipe(args.recipe, args.format);
  if (args.format != Format::kNvfp4 && (args.global_scale != nullptr || args.compute_global_scale)) {
    fail(Status::kInvalidArgument, "{} has no global scale, so global_scale must be null and compute_global_scale off",
         name_of(args.format));
  }
  const bool writes_global_scale = args.compute_global_scale && args.global_scale != nullptr;
  if ((args.rows == 0 || args.cols == 0) && !writes_global_scale) return;
  if (args.compute_global_scale && !writes_global_scale) {
    fail(Status::kInvalidArgument, "compute_global_scale is set, but global_scale is null");
  }
  const Operand input("input", args.input, dtype_bytes(args.dtype), args.rows, args.cols, args.input_stride);
  codes.check_apart_from({input, scales, global_scale});
  scales.check_apart_from({input, global_scale});
  if (writes_global_scale) {
    global_scale.check_apart_from({input});
  } else if (device.is_cpu() && args.global_scale != nullptr) {
    check_given_global_scale(*args.global_scale);
  }

  const Problem problem{
      .op = Op::kQuantize, .format = args.format, .dtype = args.dtype, .m = args.rows, .k = args.cols};
  const QuantizeCall call{.input = args.input,
                          .input_stride = input.stride(),
                          .codes = args.codes,
                          .codes_stride_bytes = codes.stride(),
                          .scales = args.scales,
                          .scales_stride_bytes = scales.stride(),
                          .scale_layout = args.scale_layout,
                          .recipe = args.recipe,
                          .global_scale = args.global_scale,
                          .compute_global_scale = args.compute_global_scale,
                          .stream = args.stream};
  select_and_launch(&Kernel::quantize, problem, device, call, forced_kernel);
}

void dequantize(const Device& device, const DequantizeArgs& args, std::string_view forced_kernel) {
  ScaledMatrix input = args.input;
  const auto [codes, scales, global_scale] = check_matrix(input, args.global_scale);
  check_float(args.dtype, "dtype");
  if (input.rows == 0 || input.cols == 0) return;
  const Operand output("output", args.output, dtype_bytes(args.dtype), input.rows, input.cols, args.output_stride);
  output.check_apart_from({codes, scales, global_scale});
  input.codes_stride_bytes = codes.stride();
  input.scales_stride_bytes = scales.stride();

  const Problem problem{
      .op = Op::kDequantize, .format = input.format, .dtype = args.dtype, .m = input.rows, .k = input.cols};
  const DequantizeCall call{.input = input,
                            .global_scale = args.global_scale,
                            .output = args.output,
                            .output_stride = output.stride(),
                            .stream = args.stream};
  select_and_launch(&Kernel::dequantize, problem, device, call, forced_kernel);
}

}  // namespace blockscale
