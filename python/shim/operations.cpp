// The ops that need no plan. PyTorch takes long over each argument and result, so the usual ones come first.
#include <array>
#include <tuple>

#include "matrices.h"

namespace blockscale::shim {
namespace {

Matrix quantize_rows(const Tensor& input, int64_t format, int64_t recipe, bool tiled,
                     const std::optional<Tensor>& global_scale, bool divides, bool computes) {
  const blockscale_device device = device_of(input);
  const blockscale_dtype dtype = float_dtype(input.scalar_type(), "input");
  const Rows rows(input, "input");
  Matrix output = Matrix::like(input, format, tiled);
  if (global_scale) output.set_global_scale(*global_scale, divides);
  const blockscale_quantize_args args{.size = sizeof args,
                                      .device = device,
                                      .dtype = dtype,
                                      .input = rows.data,
                                      .input_stride = rows.stride,
                                      .output = &output.view,
                                      .recipe = static_cast<blockscale_recipe>(recipe),
                                      .compute_global_scale = computes ? 1 : 0,
                                      .stream = stream_of(device)};
  check(blockscale_quantize(&args));
  return output;
}

std::tuple<Tensor, Tensor> quantize(const Tensor& input, int64_t format, int64_t recipe, bool tiled,
                                    const std::optional<Tensor>& global_scale, bool divides) {
  const Matrix output = quantize_rows(input, format, recipe, tiled, global_scale, divides, false);
  return {output.codes.tensor, output.scales.tensor};
}

// The first result is the global scale.
std::tuple<Tensor, Tensor, Tensor> quantize_nvfp4(const Tensor& input, int64_t recipe, bool tiled, bool divides) {
  const Tensor scale = empty(device_of(input), {}, ScalarType::Float);
  const Matrix output = quantize_rows(input, BLOCKSCALE_NVFP4, recipe, tiled, scale, divides, true);
  return {scale, output.codes.tensor, output.scales.tensor};
}

Tensor dequantize(const Tensor& codes, const Tensor& scales, int64_t format, ScalarType type, bool tiled,
                  const std::optional<Tensor>& global_scale, bool divides) {
  const blockscale_device device = device_of(codes);
  const blockscale_dtype dtype = float_dtype(type, "dtype");
  Matrix input(codes, scales, format, tiled);
  if (global_scale) input.set_global_scale(*global_scale, divides);
  Tensor output = empty(device, with_cols(codes, input.view.cols), type);
  const blockscale_dequantize_args args{.size = sizeof args,
                                        .device = device,
                                        .dtype = dtype,
                                        .input = &input.view,
                                        .output = output.data_ptr(),
                                        .stream = stream_of(device)};
  check(blockscale_dequantize(&args));
  return output;
}

// Floats come first here too, or torch.library.opcheck cannot sum the results.
std::tuple<Tensor, Tensor> route(const Tensor& logits, int64_t top_k, int64_t router, bool renormalize,
                                 const std::optional<Tensor>& choice_bias, int64_t groups, int64_t groups_kept,
                                 double scaling, int64_t score, int64_t group_score) {
  const blockscale_device device = device_of(logits);
  const blockscale_dtype dtype = float_dtype(logits.scalar_type(), "logits");
  const Rows rows(logits, "logits");
  if (top_k < 1 || top_k > rows.cols) refuse("top_k is ", top_k, ", but must be from 1 to the ", rows.cols, " experts");
  if (scaling == 0) refuse("scaling is 0, which would leave no weight");
  std::optional<Tensor> bias;
  if (choice_bias) {
    check_device(*choice_bias, "choice_bias", device);
    float_dtype(choice_bias->scalar_type(), "choice_bias");
    if (shape_of(*choice_bias) != Shape{rows.cols}) {
      refuse("choice_bias is ", describe(*choice_bias), ", but there are ", rows.cols, " experts");
    }
    bias = dense(*choice_bias, ScalarType::Float);
  }
  const Shape shape = with_cols(logits, top_k);
  const Tensor ids = empty(device, shape, ScalarType::Int);
  const Tensor weights = empty(device, shape, ScalarType::Float);
  const blockscale_route_args args{.size = sizeof args,
                                   .device = device,
                                   .router = static_cast<blockscale_router>(router),
                                   .tokens = rows.count,
                                   .experts = rows.cols,
                                   .top_k = top_k,
                                   .logits = rows.data,
                                   .logits_stride = rows.stride,
                                   .logits_dtype = dtype,
                                   .renormalize = renormalize ? 1 : 0,
                                   .choice_bias = bias ? static_cast<const float*>(bias->data_ptr()) : nullptr,
                                   .groups = groups,
                                   .groups_kept = groups_kept,
                                   .scaling = scaling,
                                   .topk_ids = static_cast<int32_t*>(ids.data_ptr()),
                                   .topk_weights = static_cast<float*>(weights.data_ptr()),
                                   .stream = stream_of(device),
                                   .score = static_cast<blockscale_score_function>(score),
                                   .group_score = static_cast<blockscale_group_score>(group_score)};
  check(blockscale_route(&args));
  return {weights, ids};
}

constexpr std::array kOps{
    Op{"quantize",
       "(Tensor input, int format, int recipe, bool tiled=False, Tensor? global_scale=None, bool divides=False) -> "
       "(Tensor, Tensor)",
       TORCH_BOX(&quantize)},
    Op{"quantize_nvfp4", "(Tensor input, int recipe, bool tiled, bool divides) -> (Tensor, Tensor, Tensor)",
       TORCH_BOX(&quantize_nvfp4)},
    Op{"dequantize",
       "(Tensor codes, Tensor scales, int format, ScalarType dtype, bool tiled=False, Tensor? global_scale=None, "
       "bool divides=False) -> Tensor",
       TORCH_BOX(&dequantize)},
    Op{"route",
       "(Tensor logits, int top_k, int router, bool renormalize, Tensor? choice_bias=None, int groups=1, "
       "int groups_kept=1, float scaling=1.0, int score=0, int group_score=0) -> (Tensor, Tensor)",
       TORCH_BOX(&route)},
};

}  // namespace

BLOCKSCALE_REGISTER_OPS(kOps)

}  // namespace blockscale::shim
