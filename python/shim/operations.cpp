// The ops that need no plan. PyTorch takes long over each argument and result, so the usual ones come first.
#include <array>
#include <tuple>

#include "matrices.h"
#include "routing.h"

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
  const Routing routing(logits, top_k, router, renormalize, choice_bias, groups, groups_kept, scaling, score,
                        group_score);
  check(blockscale_route(&routing.args));
  return {routing.weights, routing.ids};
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
    Op{"route", "(" BLOCKSCALE_ROUTER_SIGNATURE ") -> (Tensor, Tensor)", TORCH_BOX(&route)},
};

}  // namespace

BLOCKSCALE_REGISTER_OPS(kOps)

}  // namespace blockscale::shim
