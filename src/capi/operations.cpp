// The operations that need no plan.
#include "capi/boundary.h"
#include "checkpoint/tools/scale_search.h"
#include "ops/operand.h"
#include "ops/quantize.h"
#include "ops/route.h"

using namespace blockscale;
using namespace blockscale::capi;

namespace {

QuantizeArgs quantize_args_of(const blockscale_quantize_args& call) {
  const auto output = oriented<OutputMatrix>(call.output, false, "output");
  const auto recipe = static_cast<Recipe>(call.recipe);
  if (is_nvfp4_recipe(recipe)) check_global_scale_sense(recipe, output.global_scale);
  return {.output = output,
          .recipe = recipe,
          .dtype = static_cast<DType>(call.dtype),
          .input = call.input,
          .input_stride = call.input_stride,
          .compute_global_scale = call.compute_global_scale != 0,
          .stream = call.stream};
}

}  // namespace

blockscale_status blockscale_matrix_bytes(const blockscale_matrix* matrix, int64_t* codes_bytes,
                                          int64_t* scales_bytes) {
  return guard([&] {
    const blockscale_matrix theirs = read_sized(matrix, "matrix");
    const ScaledMatrix shape = matrix_of(theirs);
    check_weight_shape(shape);
    required(codes_bytes, "codes_bytes") = shape.rows * code_bytes(shape.format, shape.cols);
    const ScaleTile tile = tile_of(theirs, "matrix");
    required(scales_bytes, "scales_bytes") = has_float_scales(shape.format)
                                                 ? tile.count(shape.rows, shape.cols) * int64_t{sizeof(float)}
                                                 : scale_bytes(shape.scale_layout, shape.rows, shape.blocks());
  });
}

blockscale_status blockscale_quantize(const blockscale_quantize_args* args) {
  return guard([&] {
    const blockscale_quantize_args call = read_sized(args, "args");
    quantize(device_of(call.device), quantize_args_of(call));
  });
}

blockscale_status blockscale_quantize_searching(const blockscale_quantize_args* args) {
  return guard([&] {
    const blockscale_quantize_args call = read_sized(args, "args");
    if (call.device != BLOCKSCALE_CPU)
      fail(Status::kUnsupported, "device is {}, but scales are searched only on the CPU", call.device);
    quantize_searching(quantize_args_of(call));
  });
}

blockscale_status blockscale_dequantize(const blockscale_dequantize_args* args) {
  return guard([&] {
    const blockscale_dequantize_args call = read_sized(args, "args");
    const auto input = oriented<InputMatrix>(call.input, false, "input");
    check_format(input.format, "format");
    if (!has_global_scale(input.format) && input.global_scale.address != nullptr) {
      fail(Status::kInvalidArgument, "{} has no global scale, so global_scale must be null", name_of(input.format));
    }
    dequantize(device_of(call.device), {.input = input,
                                        .dtype = static_cast<DType>(call.dtype),
                                        .output = call.output,
                                        .output_stride = call.output_stride,
                                        .stream = call.stream});
  });
}

blockscale_status blockscale_route(const blockscale_route_args* args) {
  return guard([&] {
    const blockscale_route_args call = read_sized(args, "args");
    route(device_of(call.device), route_args_of(call));
  });
}
