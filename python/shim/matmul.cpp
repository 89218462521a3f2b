// The product of two block-scaled matrices, alone and as a linear layer's three.
#include "blockscale/matmul.h"

#include <array>
#include <tuple>

#include "blockscale/norm.h"
#include "matrices.h"

namespace blockscale::shim {
namespace {

constexpr int64_t kE4m3 = BLOCKSCALE_MXFP8_E4M3;

// An operand's flags are its format, plus these.
constexpr int64_t kTiled = 8;
constexpr int64_t kDivides = 16;
constexpr int64_t kColumnwise = 32;

// Without scales, `codes` is unquantized values.
struct Side {
  Tensor codes;
  int64_t flags;
  Optional scales;
  Optional global_scale;
};

class Operand {
 public:
  Operand(const char* name, const Side& side) : columnwise((side.flags & kColumnwise) != 0 ? 1 : 0) {
    const auto& [codes, flags, scales, global_scale] = side;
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

// What a product has beside its operands.
struct Terms {
  Optional bias;
  Optional c;
  Optional group_sizes;
  double alpha = 1;
  double beta = 0;
};

// One product, checked, and its output. `fields` points into it.
class Product {
 public:
  Product(const Side& left, const Side& right, ScalarType type, const Terms& terms = {})
      : a_("a", left), b_("b", right), alpha_(static_cast<float>(terms.alpha)) {
    const blockscale_device device = device_of(left.codes);
    check_device(right.codes, "b", device);
    float_dtype(type, "dtype");
    const int64_t groups = terms.group_sizes ? terms.group_sizes->numel() : 0;
    const bool b_is_stack = terms.group_sizes && a_.columnwise == 0;
    if (terms.group_sizes && groups == 0) refuse("group_sizes is empty, but must have at least one group");
    if (b_is_stack && (right.codes.dim() != 3 || right.codes.size(0) != groups))
      refuse("b is ", describe(right.codes), ", but must be a stack of ", groups, " matrices, one for each group");
    if (terms.group_sizes) sizes_ = checked_group_sizes(*terms.group_sizes, device, groups);
    const auto for_each_group = [&](Shape shape) {
      if (groups != 0) shape.insert(shape.begin(), groups);
      return shape;
    };
    const int64_t n = b_.columnwise != 0 ? b_.view.cols : b_.view.rows / (b_is_stack ? groups : 1);
    const Shape shape = a_.columnwise != 0 ? for_each_group({a_.view.cols, n}) : with_cols(left.codes, n);
    if (terms.bias) {
      float_dtype(terms.bias->scalar_type(), "bias");
      bias_ =
          checked_dense(dense(*terms.bias, ScalarType::Float), "bias", device, ScalarType::Float, for_each_group({n}));
    }
    c_ = checked_dense(terms.c, "c", device, type, shape);
    output = empty(device, shape, type);
    fields = {.size = sizeof fields,
              .a = &a_.view,
              .b = &b_.view,
              .a_columnwise = a_.columnwise,
              .b_columnwise = b_.columnwise,
              .alpha = &alpha_,
              .beta = terms.c ? terms.beta : 0,
              .c = data_of(c_),
              .bias = floats_of(bias_),
              .output = data_of(output),
              .a_unquantized = a_.unquantized,
              .b_unquantized = b_.unquantized,
              .groups = groups,
              .group_sizes = static_cast<const int32_t*>(data_of(sizes_))};
  }
  Product(const Product&) = delete;
  Product& operator=(const Product&) = delete;

  Optional output;
  blockscale_product fields{};

 private:
  Operand a_;
  Operand b_;
  float alpha_;
  Optional sizes_;
  Optional bias_;
  Optional c_;
};

// Their outputs are on the device of `like`, and of its type.
void multiply(std::initializer_list<blockscale_product> products, const Tensor& like, bool fold) {
  const blockscale_device device = device_of(like);
  blockscale_matmul_args args{.size = sizeof args,
                              .device = device,
                              .dtype = float_dtype(like.scalar_type(), "dtype"),
                              .products = products.begin(),
                              .count = std::ssize(products),
                              .stream = stream_of(device),
                              .may_fold = fold ? 1 : 0};
  check(blockscale_matmul_workspace_bytes(&args, &args.workspace_bytes));
  const Workspace workspace(device, args.workspace_bytes);
  args.workspace = workspace.data;
  check(blockscale_matmul(&args));
}

Tensor result_of(const Product& product, bool fold) {
  multiply({product.fields}, *product.output, fold);
  return *product.output;
}

Tensor matmul(const Tensor& a_codes, const Optional& a_scales, const Optional& a_global_scale, int64_t a_flags,
              const Tensor& b_codes, const Optional& b_scales, const Optional& b_global_scale, int64_t b_flags,
              const Optional& bias, const Optional& c, const Optional& group_sizes, double alpha, double beta,
              bool fold, ScalarType type) {
  return result_of({{a_codes, a_flags, a_scales, a_global_scale},
                    {b_codes, b_flags, b_scales, b_global_scale},
                    type,
                    {bias, c, group_sizes, alpha, beta}},
                   fold);
}

// PyTorch takes longer over an op than a small layer's kernels do, so each of its passes is one. A weight without
// scales is unquantized. `tiled` holds for all the scales that they take and give.

// Gives the output, and the input's column-wise codes and scales, which are empty unless it `keeps_columns`.
std::tuple<Tensor, Tensor, Tensor> mxfp8_linear(const Tensor& input, const Tensor& weight,
                                                const Optional& weight_scales, const Optional& bias, bool keeps_columns,
                                                bool fold, bool tiled) {
  const blockscale_device device = device_of(input);
  const Rows x(input, "input", kRowAlignment);
  const Tensor codes = empty(device, keeps_columns ? shape_of(input) : Shape{0}, ScalarType::Byte);
  const Tensor scales = empty(device, keeps_columns ? ColumnMatrix::scale_shape(x, tiled) : Shape{0}, ScalarType::Byte);
  if (keeps_columns) {
    const ColumnMatrix columns(codes, scales, kE4m3, tiled);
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
  const Product product({x.tensor, kE4m3}, {weight, kE4m3 + (tiled ? kTiled : 0), weight_scales}, input.scalar_type(),
                        {.bias = bias});
  return {result_of(product, fold), codes, scales};
}

// Gives the gradients of the input and of the weight. Each is empty without what it takes: the weight down its columns,
// and the input's column-wise codes.
std::tuple<Tensor, Tensor> mxfp8_linear_backward(const Tensor& grad, const Optional& weight,
                                                 const Optional& weight_scales, const Optional& codes,
                                                 const Optional& scales, int64_t grad_format, bool fold, bool tiled,
                                                 ScalarType weight_type) {
  const Rows rows(grad, "grad", kRowAlignment);
  const int64_t by_columns = kE4m3 + kColumnwise + (tiled ? kTiled : 0);
  std::optional<Product> to_input;
  std::optional<Product> to_weight;
  if (weight)
    to_input.emplace(Side{rows.tensor, grad_format}, Side{*weight, by_columns, weight_scales}, grad.scalar_type());
  if (codes)
    to_weight.emplace(Side{rows.tensor, grad_format + kColumnwise}, Side{*codes, by_columns, scales}, weight_type);
  // One call saves two launches, but holds both workspaces at once. Only a small layer waits for its launches.
  constexpr int64_t kSmallValues = int64_t{1} << 25;
  if (to_input && to_weight && weight_type == grad.scalar_type() &&
      2 * grad.numel() + weight->numel() + codes->numel() <= kSmallValues) {
    multiply({to_weight->fields, to_input->fields}, grad, fold);
    return {*to_input->output, *to_weight->output};
  }
  const auto result = [&](const std::optional<Product>& product, ScalarType type) {
    return product ? result_of(*product, fold) : empty(device_of(grad), {0}, type);
  };
  // This one first, since the input's gradient is used next and may then still be in L2.
  const Tensor grad_weight = result(to_weight, weight_type);
  return {result(to_input, grad.scalar_type()), grad_weight};
}

constexpr std::array kOps{
    Op{"matmul",
       "(Tensor a_codes, Tensor? a_scales, Tensor? a_global_scale, int a_flags, Tensor b_codes, Tensor? b_scales, "
       "Tensor? b_global_scale, int b_flags, Tensor? bias, Tensor? c, Tensor? group_sizes, float alpha, float beta, "
       "bool fold, ScalarType dtype) -> Tensor",
       TORCH_BOX(&matmul)},
    Op{"mxfp8_linear",
       "(Tensor input, Tensor weight, Tensor? weight_scales, Tensor? bias, bool keeps_columns, bool fold, bool tiled) "
       "-> (Tensor, Tensor, Tensor)",
       TORCH_BOX(&mxfp8_linear)},
    Op{"mxfp8_linear_backward",
       "(Tensor grad, Tensor? weight, Tensor? weight_scales, Tensor? codes, Tensor? scales, int grad_format, "
       "bool fold, bool tiled, ScalarType weight_type) -> (Tensor, Tensor)",
       TORCH_BOX(&mxfp8_linear_backward)},
};

}  // namespace

BLOCKSCALE_REGISTER_OPS(kOps)

}  // namespace blockscale::shim
