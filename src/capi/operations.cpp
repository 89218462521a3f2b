// The operations that need no plan.
#include "capi/boundary.h"
#include "ops/operand.h"
#include "ops/quantize.h"
#include "ops/route.h"

using namespace blockscale;
using namespace blockscale::capi;

blockscale_status blockscale_matrix_bytes(const blockscale_matrix* matrix, int64_t* codes_bytes,
                                          int64_t* scales_bytes) {
  return guard([&] {
    const ScaledMatrix shape = matrix_of(read_sized(matrix, "matrix"));
    check_matrix_shape(shape);
    required(codes_bytes, "codes_bytes") = shape.rows * code_bytes(shape.format, shape.cols);
    required(scales_bytes, "scales_bytes") = scale_bytes(shape.scale_layout, shape.rows, shape.blocks_per_row());
  });
}

blockscale_status blockscale_quantize(const blockscale_quantize_args* args) {
  return guard([&] {
    const blockscale_quantize_args call = read_sized(args, "args");
    const blockscale_matrix output = read_sized(call.output, "output");
    const auto recipe = static_cast<Recipe>(call.recipe);
    if (call.recipe <= BLOCKSCALE_NVFP4_TRANSFORMER_ENGINE && is_nvfp4_recipe(recipe)) {
      check_global_scale_sense(recipe, output.global_scale, output.global_scale_divides != 0);
    }
    quantize(device_of(call.device), {.format = static_cast<Format>(output.format),
                                      .recipe = recipe,
                                      .dtype = static_cast<DType>(call.dtype),
                                      .rows = output.rows,
                                      .cols = output.cols,
                                      .input = call.input,
                                      .input_stride = call.input_stride,
                                      .codes = static_cast<uint8_t*>(output.codes),
                                      .codes_stride_bytes = output.codes_stride_bytes,
                                      .scales = static_cast<uint8_t*>(output.scales),
                                      .scales_stride_bytes = output.scales_stride_bytes,
                                      .scale_layout = static_cast<ScaleLayout>(output.scale_layout),
                                      .global_scale = output.global_scale,
                                      .compute_global_scale = call.compute_global_scale != 0,
                                      .stream = call.stream});
  });
}

blockscale_status blockscale_dequantize(const blockscale_dequantize_args* args) {
  return guard([&] {
    const blockscale_dequantize_args call = read_sized(args, "args");
    const blockscale_matrix input = read_sized(call.input, "input");
    const auto format = static_cast<Format>(input.format);
    check_format(format, "format");
    if (format != Format::kNvfp4 && input.global_scale != nullptr) {
      fail(Status::kInvalidArgument, "{} has no global scale, so global_scale must be null", name_of(format));
    }
    dequantize(device_of(call.device), {.input = matrix_of(input),
                                        .global_scale = input.global_scale,
                                        .dtype = static_cast<DType>(call.dtype),
                                        .output = call.output,
                                        .output_stride = call.output_stride,
                                        .stream = call.stream});
  });
}

blockscale_status blockscale_route(const blockscale_route_args* args) {
  return guard([&] {
    const blockscale_route_args call = read_sized(args, "args");
    const int64_t groups = call.groups != 0 ? call.groups : 1;
    const Router preset = preset_router(static_cast<RouterKind>(call.router));
    const Router router{.score = preset.score,
                        .renormalize = preset.renormalize || call.renormalize != 0,
                        .groups = groups,
                        .groups_kept = call.groups_kept != 0 ? call.groups_kept : groups,
                        .scaling = call.scaling != 0 ? static_cast<float>(call.scaling) : 1};
    route(device_of(call.device), {.router = router,
                                   .tokens = call.tokens,
                                   .experts = call.experts,
                                   .top_k = call.top_k,
                                   .logits = call.logits,
                                   .logits_dtype = static_cast<DType>(call.logits_dtype),
                                   .logits_stride = call.logits_stride,
                                   .choice_bias = call.choice_bias,
                                   .topk_ids = call.topk_ids,
                                   .topk_weights = call.topk_weights,
                                   .stream = call.stream});
  });
}
