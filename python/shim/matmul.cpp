// The product of two block-scaled matrices, alone and as a linear layer's three.
#include "blockscale/matmul.h"

#include <array>
#include <tuple>

#include "blockscale/norm.h"
#include "matrices.h"

namespace blockscale::shim {
namespace {

constexpr int64_t kRowAlignment = 16;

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

// PyTorch takes longer over an op than a small layer's kernels do, so each of its passes is one. A weight without
// scales is unquantized.

// Gives the output, and the input's column-wise codes and scales, which are empty unless it `keeps_columns`.
std::tuple<Tensor, Tensor, Tensor> mxfp8_linear(const Tensor& input, const Tensor& weight,
                                                const Optional& weight_scales, const Optional& bias, bool keeps_columns,
                                                bool fold) {
  const blockscale_device device = device_of(input);
  const Rows x(input, "input", kRowAlignment);
  const Tensor codes = empty(device, keeps_columns ? shape_of(input) : Shape{0}, ScalarType::Byte);
  const Tensor scales = empty(device, keeps_columns ? ColumnMatrix::scale_shape(x, false) : Shape{0}, ScalarType::Byte);
  if (keeps_columns) {
    const ColumnMatrix columns(codes, scales, BLOCKSCALE_MXFP8_E4M3, false);
    const blockscale_norm_args args{.size = sizeof args,
                                    .device = device,
                                    .dtype = float_dtype(input.scalar_type(), "input"),
                                    .kind = BLOCKSCALE_NO_NORM,
                                    .input = x.data,
                                    .input_stride = x.stride,
                                    .columnwise = &columns.view,
                                    .stream = stream_of(device)};
    check(blockscale_norm(&args));
  }
  return {matmul(x.tensor, {}, {}, BLOCKSCALE_MXFP8_E4M3, weight, weight_scales, {}, BLOCKSCALE_MXFP8_E4M3, bias, {},
                 {}, 1, 0, fold, input.scalar_type()),
          codes, scales};
}

// Gives the gradients of the input and of the weight. Each is empty without what it takes: the weight down its columns,
// and the input's column-wise codes.
std::tuple<Tensor, Tensor> mxfp8_linear_backward(const Tensor& grad, const Optional& weight,
                                                 const Optional& weight_scales, const Optional& codes,
                                                 const Optional& scales, int64_t grad_format, bool fold,
                                                 ScalarType weight_type) {
  const Rows rows(grad, "grad", kRowAlignment);
  const auto product = [&](int64_t flags, const Optional& b, const Optional& b_scales, ScalarType type) {
    if (!b) return empty(device_of(grad), {0}, type);
    return matmul(rows.tensor, {}, {}, flags, *b, b_scales, {}, BLOCKSCALE_MXFP8_E4M3 + kColumnwise, {}, {}, {}, 1, 0,
                  fold, type);
  };
  // This one first, since the input's gradient is used next and may then still be in L2.
  const Tensor grad_weight = product(grad_format + kColumnwise, codes, scales, weight_type);
  return {product(grad_format, weight, weight_scales, grad.scalar_type()), grad_weight};
}

constexpr std::array kOps{
    Op{"matmul",
       "(Tensor a_codes, Tensor? a_scales, Tensor? a_global_scale, int a_flags, Tensor b_codes, Tensor? b_scales, "
       "Tensor? b_global_scale, int b_flags, Tensor? bias, Tensor? c, Tensor? group_sizes, float alpha, float beta, "
       "bool fold, ScalarType dtype) -> Tensor",
       TORCH_BOX(&matmul)},
    Op{"mxfp8_linear",
       "(Tensor input, Tensor weight, Tensor? weight_scales, Tensor? bias, bool keeps_columns, bool fold) -> (Tensor, "
       "Tensor, Tensor)",
       TORCH_BOX(&mxfp8_linear)},
    Op{"mxfp8_linear_backward",
       "(Tensor grad, Tensor? weight, Tensor? weight_scales, Tensor? codes, Tensor? scales, int grad_format, bool "
       "fold, "
       "ScalarType weight_type) -> (Tensor, Tensor)",
       TORCH_BOX(&mxfp8_linear_backward)},
};

}  // namespace

BLOCKSCALE_REGISTER_OPS(kOps)

}  // namespace blockscale::shim
