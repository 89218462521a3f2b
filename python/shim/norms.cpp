// The fused norm, and its backward pass.
#include <array>
#include <tuple>

#include "blockscale/norm.h"
#include "matrices.h"

namespace blockscale::shim {
namespace {

Rows rows_like(const Tensor& tensor, const char* name, const Tensor& input) {
  check_like(tensor, name, device_of(input), input.scalar_type(), shape_of(input));
  return {tensor, name, kRowAlignment};
}

Shape leading_shape(const Tensor& tensor) {
  Shape shape = shape_of(tensor);
  shape.pop_back();
  return shape;
}

// Gives the sum, rsigma, the mean, and the row-wise and column-wise codes and scales. Those not asked for are empty.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> norm(const Tensor& input, const Optional& residual,
                                                                        const Optional& gamma, const Optional& beta,
                                                                        const Optional& global_scale, int64_t kind,
                                                                        double epsilon, bool zero_centered, bool f32,
                                                                        int64_t format, bool tiled, int64_t recipe,
                                                                        bool divides, bool rowwise, bool columnwise) {
  const blockscale_device device = device_of(input);
  const ScalarType type = input.scalar_type();
  const blockscale_dtype dtype = float_dtype(type, "input");
  if (epsilon <= 0) refuse("eps is ", epsilon, ", but must be positive");
  const Rows x(input, "input", kRowAlignment);
  const Rows addend = residual ? rows_like(*residual, "residual", input) : x;
  const Optional weights = checked_dense(gamma, "weight", device, type, {x.cols});
  const Optional shifts = checked_dense(beta, "bias", device, type, {x.cols});

  const auto make = [&](bool wanted, const Shape& shape, ScalarType of) {
    return empty(device, wanted ? shape : Shape{0}, of);
  };
  const Tensor sum = make(residual.has_value(), shape_of(input), type);
  const Tensor rsigma = make(kind != BLOCKSCALE_NO_NORM, leading_shape(input), ScalarType::Float);
  const Tensor mean = make(kind == BLOCKSCALE_LAYER_NORM, leading_shape(input), ScalarType::Float);
  std::optional<Matrix> rows;
  if (rowwise) rows = Matrix::like(input, format, tiled);
  if (rowwise && global_scale) rows->set_global_scale(*global_scale, divides);
  const Tensor col_codes = make(columnwise, shape_of(input), ScalarType::Byte);
  const Tensor col_scales = make(columnwise, ColumnMatrix::scale_shape(x, tiled), ScalarType::Byte);
  std::optional<ColumnMatrix> cols;
  if (columnwise) cols.emplace(col_codes, col_scales, format, tiled);

  const blockscale_norm_args args{.size = sizeof args,
                                  .device = device,
                                  .dtype = dtype,
                                  .kind = static_cast<blockscale_norm_kind>(kind),
                                  .zero_centered_gamma = zero_centered ? 1 : 0,
                                  .f32_intermediate = f32 ? 1 : 0,
                                  .recipe = static_cast<blockscale_recipe>(recipe),
                                  .epsilon = epsilon,
                                  .input = x.data,
                                  .input_stride = x.stride,
                                  .residual = residual && x.count != 0 ? addend.data : nullptr,
                                  .residual_stride = addend.stride,
                                  .sum = data_of(sum),
                                  .gamma = data_of(weights),
                                  .beta = data_of(shifts),
                                  .rowwise = rows ? &rows->view : nullptr,
                                  .columnwise = cols ? &cols->view : nullptr,
                                  .rsigma = floats_of(rsigma),
                                  .mean = floats_of(mean),
                                  .stream = stream_of(device)};
  check(blockscale_norm(&args));
  const auto nothing = [&] { return make(false, {}, ScalarType::Byte); };
  return {sum,       rsigma,    mean, rows ? rows->codes.tensor : nothing(), rows ? rows->scales.tensor : nothing(),
          col_codes, col_scales};
}

// The result is y, and `sum` gets input + residual if both are given.
Tensor plain_norm(const Tensor& input, const Optional& residual, const Optional& sum, const Tensor& gamma,
                  double epsilon, bool zero_centered) {
  const blockscale_device device = device_of(input);
  const ScalarType type = input.scalar_type();
  const blockscale_dtype dtype = float_dtype(type, "input");
  if (epsilon <= 0) refuse("eps is ", epsilon, ", but must be positive");
  const Rows x(input, "input", kRowAlignment);
  const Rows addend = residual ? rows_like(*residual, "residual", input) : x;
  const Optional weights = checked_dense(gamma, "weight", device, type, {x.cols});
  Tensor output = empty(device, shape_of(input), type);
  const blockscale_norm_args args{.size = sizeof args,
                                  .device = device,
                                  .dtype = dtype,
                                  .zero_centered_gamma = zero_centered ? 1 : 0,
                                  .epsilon = epsilon,
                                  .input = x.data,
                                  .input_stride = x.stride,
                                  .residual = residual && x.count != 0 ? addend.data : nullptr,
                                  .residual_stride = addend.stride,
                                  .sum = data_of(sum),
                                  .gamma = data_of(weights),
                                  .stream = stream_of(device),
                                  .output = data_of(output),
                                  .rows = x.count,
                                  .cols = x.cols};
  check(blockscale_norm(&args));
  return output;
}

Tensor rms_norm(const Tensor& input, const Tensor& gamma, double epsilon, bool zero_centered) {
  return plain_norm(input, std::nullopt, std::nullopt, gamma, epsilon, zero_centered);
}

// The second result is the sum.
std::tuple<Tensor, Tensor> add_rms_norm(const Tensor& input, const Tensor& residual, const Tensor& gamma,
                                        double epsilon, bool zero_centered) {
  const Tensor sum = empty(device_of(input), shape_of(input), input.scalar_type());
  return {plain_norm(input, residual, sum, gamma, epsilon, zero_centered), sum};
}

// A mean makes it LayerNorm's. The last result is empty without one.
std::tuple<Tensor, Tensor, Tensor> norm_backward(const Tensor& grad, const Tensor& input, const Tensor& gamma,
                                                 const Tensor& rsigma, const Optional& mean, bool zero_centered) {
  const blockscale_device device = device_of(input);
  const ScalarType type = input.scalar_type();
  const blockscale_dtype dtype = float_dtype(type, "input");
  const Rows x(input, "input", kRowAlignment);
  const Rows grad_rows = rows_like(grad, "grad", input);
  const Optional weights = checked_dense(gamma, "weight", device, type, {x.cols});
  const Optional rsigmas = checked_dense(rsigma, "rsigma", device, ScalarType::Float, leading_shape(input));
  const Optional means = checked_dense(mean, "mean", device, ScalarType::Float, leading_shape(input));
  const Tensor grad_input = empty(device, shape_of(input), type);
  const Tensor grad_gamma = empty(device, {x.cols}, ScalarType::Float);
  const Tensor grad_beta = empty(device, {mean ? x.cols : 0}, ScalarType::Float);
  blockscale_norm_backward_args args{.size = sizeof args,
                                     .device = device,
                                     .dtype = dtype,
                                     .kind = mean ? BLOCKSCALE_LAYER_NORM : BLOCKSCALE_RMS_NORM,
                                     .zero_centered_gamma = zero_centered ? 1 : 0,
                                     .rows = x.count,
                                     .cols = x.cols,
                                     .input = x.data,
                                     .input_stride = x.stride,
                                     .gamma = data_of(weights),
                                     .rsigma = floats_of(rsigmas),
                                     .mean = floats_of(means),
                                     .grad_output = grad_rows.data,
                                     .grad_output_stride = grad_rows.stride,
                                     .grad_input = data_of(grad_input),
                                     .grad_gamma = floats_of(grad_gamma),
                                     .grad_beta = floats_of(grad_beta),
                                     .stream = stream_of(device)};
  check(blockscale_norm_backward_workspace_bytes(&args, &args.workspace_bytes));
  const Workspace workspace(device, args.workspace_bytes);
  args.workspace = workspace.data;
  check(blockscale_norm_backward(&args));
  return {grad_input, grad_gamma, grad_beta};
}

constexpr std::array kOps{
    Op{"norm",
       "(Tensor input, Tensor? residual, Tensor? gamma, Tensor? beta, Tensor? global_scale, int kind, float epsilon, "
       "bool zero_centered, bool f32, int format, bool tiled, int recipe, bool divides, bool rowwise, bool columnwise) "
       "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
       TORCH_BOX(&norm)},
    Op{"rms_norm", "(Tensor input, Tensor gamma, float epsilon, bool zero_centered) -> Tensor", TORCH_BOX(&rms_norm)},
    Op{"add_rms_norm",
       "(Tensor input, Tensor residual, Tensor gamma, float epsilon, bool zero_centered) -> (Tensor, Tensor)",
       TORCH_BOX(&add_rms_norm)},
    Op{"norm_backward",
       "(Tensor grad, Tensor input, Tensor gamma, Tensor rsigma, Tensor? mean, bool zero_centered) -> (Tensor, Tensor, "
       "Tensor)",
       TORCH_BOX(&norm_backward)},
};

}  // namespace

BLOCKSCALE_REGISTER_OPS(kOps)

}  // namespace blockscale::shim
