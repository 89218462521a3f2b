#include "ops/quantize.h"

#include <algorithm>

#include "base/parallel.h"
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

// Also makes the matrix's strides explicit.
template <class Matrix>
MatrixOperands check_matrix(Matrix& matrix) {
  check_matrix_shape(view_as<ScaledMatrix>(matrix));
  const ScaleLayout layout = matrix.scale_layout;
  const float* const global_scale = matrix.global_scale.address;
  const MatrixOperands operands{
      Operand("codes", matrix.codes, 1, matrix.rows, code_bytes(matrix.format, matrix.cols), matrix.codes_stride_bytes),
      layout == ScaleLayout::kLinear
          ? Operand("scales", matrix.scales, 1, matrix.rows, matrix.blocks(), matrix.scales_stride_bytes)
          : Operand("scales", matrix.scales, 1, 1, scale_bytes(layout, matrix.rows, matrix.blocks())),
      Operand("global_scale", global_scale, sizeof(float), 1, global_scale != nullptr ? 1 : 0)};
  matrix.codes_stride_bytes = operands.codes.stride();
  matrix.scales_stride_bytes = operands.scales.stride();
  return operands;
}

}  // namespace

void check_recipe(Recipe recipe, Format format) {
  if (std::ranges::find(kRecipes, recipe) == kRecipes.end()) {
    fail(Status::kInvalidArgument, "recipe is {}, which is no recipe; one must be chosen", static_cast<int>(recipe));
  }
  if (info_of(recipe).scale_type != scale_type_of(format)) {
    fail(Status::kInvalidArgument, "recipe '{}' is for {}, but the format is {}", name_of(recipe),
         is_nvfp4_recipe(recipe) ? "nvfp4" : "the MX formats", name_of(format));
  }
}

void check_global_scale_sense(Recipe recipe, const StoredGlobalScale<float>& global_scale) {
  const bool divides = global_scale.divides;
  if (global_scale.address != nullptr && divides != global_scale_divides(recipe)) {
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
  OutputMatrix output = args.output;
  const float* const given_scale = output.global_scale.address;
  const auto [codes, scales, global_scale] = check_matrix(output);
  check_float(args.dtype, "dtype");
  check_recipe(args.recipe, output.format);
  if (!has_global_scale(output.format) && (given_scale != nullptr || args.compute_global_scale)) {
    fail(Status::kInvalidArgument, "{} has no global scale, so global_scale must be null and compute_global_scale off",
         name_of(output.format));
  }
  const bool writes_global_scale = args.compute_global_scale && given_scale != nullptr;
  if ((output.rows == 0 || output.cols == 0) && !writes_global_scale) return;
  if (args.compute_global_scale && !writes_global_scale) {
    fail(Status::kInvalidArgument, "compute_global_scale is set, but global_scale is null");
  }
  const Operand input("input", args.input, dtype_bytes(args.dtype), output.rows, output.cols, args.input_stride);
  codes.check_apart_from({input, scales, global_scale});
  scales.check_apart_from({input, global_scale});
  if (writes_global_scale) {
    global_scale.check_apart_from({input});
  } else if (device.is_cpu() && given_scale != nullptr) {
    check_given_global_scale(*given_scale);
  }

  const Problem problem{
      .op = Op::kQuantize, .format = output.format, .dtype = args.dtype, .m = output.rows, .k = output.cols};
  const QuantizeCall call{.input = args.input,
                          .input_stride = input.stride(),
                          .output = output,
                          .recipe = args.recipe,
                          .compute_global_scale = args.compute_global_scale,
                          .stream = args.stream};
  select_and_launch(&Kernel::quantize, problem, device, call, forced_kernel);
}

void dequantize(const Device& device, const DequantizeArgs& args, std::string_view forced_kernel) {
  InputMatrix input = args.input;
  const auto [codes, scales, global_scale] = check_matrix(input);
  check_float(args.dtype, "dtype");
  if (input.rows == 0 || input.cols == 0) return;
  const Operand output("output", args.output, dtype_bytes(args.dtype), input.rows, input.cols, args.output_stride);
  output.check_apart_from({codes, scales, global_scale});

  const Problem problem{
      .op = Op::kDequantize, .format = input.format, .dtype = args.dtype, .m = input.rows, .k = input.cols};
  const DequantizeCall call{
      .input = input, .output = args.output, .output_stride = output.stride(), .stream = args.stream};
  select_and_launch(&Kernel::dequantize, problem, device, call, forced_kernel);
}

void dequantize_weight(const ScaledMatrix& matrix, DType dtype, void* output) {
  static const Device kCpu = cpu_device();
  if (!has_float_scales(matrix.format))
    return dequantize(kCpu, {.input = as_input(matrix), .dtype = dtype, .output = output});
  std::array<float, 256> elements{};
  for (uint32_t code = 0; code < elements.size(); ++code) elements[code] = decode(code, element_of(matrix.format));
  const int64_t size = block_size(matrix.format);
  parallel_for(matrix.rows, [&](int64_t row, int /*thread*/) {
    const IeeeScope ieee;
    const uint8_t* const codes = matrix.row_codes(row);
    for (int64_t block = 0; block < matrix.blocks(); ++block) {
      const float scale = scale_of(matrix, row, block);
      for (int64_t col = block * size; col < (block + 1) * size; ++col) {
        store_float(output, dtype, row * matrix.cols + col, elements[codes[col]] * scale);
      }
    }
  });
}

}  // namespace blockscale
