// The fused norm, its backward pass, and the product of two block-scaled matrices.
#include <array>
#include <tuple>

#include "blockscale/matmul.h"
#include "blockscale/norm.h"
#include "matrices.h"

namespace blockscale::shim {
namespace {

using Optional = std::optional<Tensor>;

constexpr int64_t kRowAlignment = 16;

void* data_of(const Optional& tensor) { return tensor && tensor->numel() != 0 ? tensor->data_ptr() : nullptr; }
float* floats_of(const Optional& tensor) { return static_cast<float*>(data_of(tensor)); }

void check_like(const Tensor& tensor, const char* name, blockscale_device device, ScalarType type, const Shape& shape) {
  check_device(tensor, name, device);
  if (tensor.scalar_type() == type && shape_of(tensor) == shape) return;
  std::string sizes;
  for (const int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  refuse(name, " is ", describe(tensor), ", but must be ", name_of(type), " [", sizes, "]");
}

Optional checked_dense(const Optional& tensor, const char* name, blockscale_device device, ScalarType type,
                       const Shape& shape) {
  if (!tensor) return std::nullopt;
  check_like(*tensor, name, device, type, shape);
  return dense(*tensor, type, kRowAlignment);
}

Rows rows_like(const Tensor& tensor, const char* name, const Tensor& input) {
  check_like(tensor, name, device_of(input), input.scalar_type(), shape_of(input));
  return {tensor, name, kRowAlignment};
}

Shape leading_shape(const Tensor& tensor) {
  Shape shape = shape_of(tensor);
  shape.pop_back();
  return shape;
}

// MXFP8 codes [..., cols] with blocks down the columns of all their rows.
struct ColumnMatrix {
  ColumnMatrix(const Tensor& code_tensor, const Tensor& scale_tensor, int64_t format, bool tiled)
      : codes(code_tensor, "codes"), scales(dense(scale_tensor, scale_tensor.scalar_type())) {
    const blockscale_device device = device_of(code_tensor);
    check_like(code_tensor, "codes", device, ScalarType::Byte, shape_of(code_tensor));
    check_like(scale_tensor, "scales", device, ScalarType::Byte, scale_shape(codes, tiled));
    view = {.size = sizeof view,
            .format = static_cast<blockscale_format>(format),
            .scale_layout = tiled ? BLOCKSCALE_SCALES_TILED_128X4 : BLOCKSCALE_SCALES_LINEAR,
            .rows = codes.count,
            .cols = codes.cols,
            .codes = codes.data,
            .codes_stride_bytes = codes.stride,
            .scales = scales.data_ptr()};
  }

  static Shape scale_shape(const Rows& rows, bool tiled) {
    const int64_t blocks = (rows.count + 31) / 32;
    return tiled ? Shape{512 * ((rows.cols + 127) / 128) * ((blocks + 3) / 4)} : Shape{blocks, rows.cols};
  }

  Rows codes;
  Tensor scales;
  blockscale_matrix view{};
};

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

// An operand's flags are its format, plus these.
constexpr int64_t kTiled = 8;
constexpr int64_t kDivides = 16;
constexpr int64_t kColumnwise = 32;

class Operand {
 public:
  // Without scales, `codes` is unquantized values.
  Operand(const char* name, const Tensor& codes, const Optional& scales, const Optional& global_scale, int64_t flags)
      : columnwise((flags & kColumnwise) != 0 ? 1 : 0) {
    const int64_t format = flags % kTiled;
    try {
      if (!scales) {
        unquantized = float_dtype(codes.scalar_type(), "values");
        const Rows& rows = values_.emplace(codes, "values", codes.is_cpu() ? 1 : kRowAlignment);
        view = {.size = sizeof view,
                .format = static_cast<blockscale_format>(format),
                .rows = rows.count,
                .cols = rows.cols,
                .codes = rows.data,
                .codes_stride_bytes = rows.stride * static_cast<int64_t>(codes.element_size())};
      } else if (columnwise != 0) {
        view = cols_.emplace(codes, *scales, format, (flags & kTiled) != 0).view;
      } else {
        Matrix& rows = rows_.emplace(codes, *scales, format, (flags & kTiled) != 0);
        if (global_scale) rows.set_global_scale(*global_scale, (flags & kDivides) != 0);
        view = rows.view;
      }
    } catch (const std::invalid_argument& error) {
      refuse(name, ".", error.what());
    }
  }

  blockscale_matrix view{};
  int32_t columnwise;
  blockscale_dtype unquantized{};

 private:
  std::optional<Rows> values_;
  std::optional<Matrix> rows_;
  std::optional<ColumnMatrix> cols_;
};

Tensor matmul(const Tensor& a_codes, const Optional& a_scales, const Optional& a_global_scale, int64_t a_flags,
              const Tensor& b_codes, const Optional& b_scales, const Optional& b_global_scale, int64_t b_flags,
              const Optional& bias, const Optional& c, const Optional& group_sizes, double alpha, double beta,
              bool fold, ScalarType type) {
  const blockscale_device device = device_of(a_codes);
  check_device(b_codes, "b", device);
  const blockscale_dtype dtype = float_dtype(type, "dtype");
  const Operand a("a", a_codes, a_scales, a_global_scale, a_flags);
  const Operand b("b", b_codes, b_scales, b_global_scale, b_flags);
  const int64_t groups = group_sizes ? group_sizes->numel() : 0;
  const bool b_is_stack = group_sizes && a.columnwise == 0;
  if (group_sizes && groups == 0) refuse("group_sizes is empty, but must have at least one group");
  if (b_is_stack && (b_codes.dim() != 3 || b_codes.size(0) != groups))
    refuse("b is ", describe(b_codes), ", but must be a stack of ", groups, " matrices, one for each group");
  const Optional sizes = group_sizes ? Optional(checked_group_sizes(*group_sizes, device, groups)) : std::nullopt;
  const auto for_each_group = [&](Shape shape) {
    if (groups != 0) shape.insert(shape.begin(), groups);
    return shape;
  };
  const int64_t n = b.columnwise != 0 ? b.view.cols : b.view.rows / (b_is_stack ? groups : 1);
  const Shape shape = a.columnwise != 0 ? for_each_group({a.view.cols, n}) : with_cols(a_codes, n);
  if (bias) float_dtype(bias->scalar_type(), "bias");
  const Optional biases = checked_dense(bias ? Optional(dense(*bias, ScalarType::Float)) : bias, "bias", device,
                                        ScalarType::Float, for_each_group({n}));
  const Optional addend = checked_dense(c, "c", device, type, shape);
  Tensor output = empty(device, shape, type);
  const auto factor = static_cast<float>(alpha);
  const blockscale_product product{.size = sizeof product,
                                   .a = &a.view,
                                   .b = &b.view,
                                   .a_columnwise = a.columnwise,
                                   .b_columnwise = b.columnwise,
                                   .alpha = &factor,
                                   .beta = c ? beta : 0,
                                   .c = data_of(addend),
                                   .bias = floats_of(biases),
                                   .output = data_of(output),
                                   .a_unquantized = a.unquantized,
                                   .b_unquantized = b.unquantized,
                                   .groups = groups,
                                   .group_sizes = static_cast<const int32_t*>(data_of(sizes))};
  blockscale_matmul_args args{.size = sizeof args,
                              .device = device,
                              .dtype = dtype,
                              .products = &product,
                              .count = 1,
                              .stream = stream_of(device),
                              .may_fold = fold ? 1 : 0};
  check(blockscale_matmul_workspace_bytes(&args, &args.workspace_bytes));
  const Workspace workspace(device, args.workspace_bytes);
  args.workspace = workspace.data;
  check(blockscale_matmul(&args));
  return output;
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
    Op{"matmul",
       "(Tensor a_codes, Tensor? a_scales, Tensor? a_global_scale, int a_flags, Tensor b_codes, Tensor? b_scales, "
       "Tensor? b_global_scale, int b_flags, Tensor? bias, Tensor? c, Tensor? group_sizes, float alpha, float beta, "
       "bool fold, ScalarType dtype) -> Tensor",
       TORCH_BOX(&matmul)},
};

}  // namespace

BLOCKSCALE_REGISTER_OPS(kOps)

}  // namespace blockscale::shim
