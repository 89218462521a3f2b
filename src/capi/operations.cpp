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
    required(scales_bytes, "scales_bytes") = scale_bytes(shape.scale_layout, shape.rows, shape.blocks());
  });
}

blockscale_status blockscale_quantize(const blockscale_quantize_args* args) {
  return guard([&] {
    const blockscale_quantize_args call = read_sized(args, "args");
    const auto output = oriented<OutputMatrix>(call.output, false, "output");
    const auto recipe = static_cast<Recipe>(call.recipe);
    if (is_nvfp4_recipe(recipe)) check_global_scale_sense(recipe, output.global_scale);
    quantize(device_of(call.device), {.output = output,
                                      .recipe = recipe,
                                      .dtype = static_cast<DType>(call.dtype),
                                      .input = call.input,
                                      .input_stride = call.input_stride,
                                      .compute_global_scale = call.compute_global_scale != 0,
                                      .stream = call.stream});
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
