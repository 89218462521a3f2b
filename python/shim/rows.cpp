// The steps around grouped products.
#include "blockscale/rows.h"

#include <array>
#include <tuple>

#include "tensors.h"

namespace blockscale::shim {
namespace {

Tensor checked_indices(const Tensor& indices, const char* name, blockscale_device device, int64_t dimensions) {
  check_device(indices, name, device);
  index_type(indices, name);
  if (indices.dim() != dimensions)
    refuse(name, " is ", describe(indices), ", but must have ", dimensions, " dimensions");
  return dense(indices, ScalarType::Int);
}

blockscale_rows_args args_of(const Rows& input, const Tensor& output, const Tensor& indices, const Optional& weights) {
  const blockscale_device device = device_of(output);
  return {.size = sizeof(blockscale_rows_args),
          .device = device,
          .dtype = float_dtype(output.scalar_type(), "input"),
          .width = input.cols,
          .input = input.data,
          .input_stride = input.stride,
          .output = data_of(output),
          .indices = static_cast<const int32_t*>(data_of(indices)),
          .weights = floats_of(weights),
          .stream = stream_of(device)};
}

// The second result is the dots, of which only those of slots with a row are written. Without `others` it is empty.
std::tuple<Tensor, Tensor> gather_rows(const Tensor& input, const Tensor& slots, int64_t top_k, const Optional& weights,
                                       const Optional& others) {
  const blockscale_device device = device_of(input);
  const Rows tokens(input, "input");
  const Tensor indices = checked_indices(slots, "slots", device, 1);
  const Shape shape{indices.numel(), tokens.cols};
  const Optional factors = checked_dense(weights, "weights", device, ScalarType::Float, {tokens.count, top_k});
  const Optional rows = checked_dense(others, "others", device, input.scalar_type(), shape);
  const Tensor output = empty(device, shape, input.scalar_type());
  const Tensor dots = empty(device, others ? Shape{tokens.count, top_k} : Shape{0}, ScalarType::Float);
  blockscale_rows_args args = args_of(tokens, output, indices, factors);
  std::tie(args.tokens, args.top_k, args.rows) = std::tuple(tokens.count, top_k, shape[0]);
  std::tie(args.others, args.dots) = std::tuple(data_of(rows), floats_of(dots));
  check(blockscale_gather_rows(&args));
  return {output, dots};
}

Tensor combine_rows(const Tensor& input, const Tensor& places, const Optional& weights) {
  const blockscale_device device = device_of(input);
  const Rows rows(input, "input");
  const Tensor indices = checked_indices(places, "places", device, 2);
  const Optional factors = checked_dense(weights, "weights", device, ScalarType::Float, shape_of(places));
  Tensor output = empty(device, with_cols(places, rows.cols), input.scalar_type());
  blockscale_rows_args args = args_of(rows, output, indices, factors);
  std::tie(args.tokens, args.top_k, args.rows) = std::tuple(places.size(0), places.size(1), rows.count);
  check(blockscale_combine_rows(&args));
  return output;
}

// Where gate and up lie: up alone, in two tensors, as halves of one, or in turns.
enum class Layout : uint8_t { kUngated, kApart, kHalves, kInterleaved };

struct Products {
  void* gate = nullptr;
  void* up = nullptr;

  // The tensors are contiguous.
  Products(const Tensor& first, const Optional& second, Layout layout) {
    (layout == Layout::kUngated ? up : gate) = data_of(first);
    if (layout == Layout::kApart) up = data_of(second);
    if (layout == Layout::kHalves && gate != nullptr)
      up = static_cast<char*>(gate) + first.size(1) / 2 * first.element_size();
  }
};

// Gives the hidden values and an empty tensor. With their gradient, it gives those of `first` and any `second`.
std::tuple<Tensor, Tensor> activate(const Tensor& first, const Optional& second, const Optional& slots,
                                    const Optional& grad, int64_t arrangement, int64_t function, double alpha,
                                    double limit, double up_offset, bool clamp_after, double situ_beta,
                                    double situ_linear_beta) {
  const blockscale_device device = device_of(first);
  const ScalarType type = first.scalar_type();
  const auto layout = static_cast<Layout>(arrangement);
  if (first.dim() != 2) refuse("first is ", describe(first), ", but must have 2 dimensions");
  if (second.has_value() != (layout == Layout::kApart)) refuse("second must be given just where gate and up lie apart");
  const Shape shape{first.size(0), first.size(1) / (layout >= Layout::kHalves ? 2 : 1)};
  const Tensor own_first = dense(first, type);
  const Optional own_second = checked_dense(second, "second", device, type, shape);
  const Optional own_slots = checked_dense(slots, "slots", device, ScalarType::Int, {shape[0]});
  const Optional hidden = grad ? checked_dense(grad, "grad", device, type, shape) : empty(device, shape, type);
  const Tensor first_result = grad ? empty(device, shape_of(first), type) : *hidden;
  const Tensor second_result = empty(device, grad && second ? shape : Shape{0}, type);
  const blockscale_moe_desc experts{.size = sizeof experts,
                                    .device = device,
                                    .dtype = float_dtype(type, "first"),
                                    .intermediate = shape[1],
                                    .swiglu_alpha = alpha,
                                    .swiglu_limit = limit,
                                    .swiglu_up_offset = up_offset,
                                    .activation_function = static_cast<blockscale_activation_function>(function),
                                    .ungated = layout == Layout::kUngated ? 1 : 0,
                                    .clamp_after = clamp_after ? 1 : 0,
                                    .situ_beta = situ_beta,
                                    .situ_linear_beta = situ_linear_beta};
  const Products products(own_first, own_second, layout);
  const Products grads(first_result, second_result, layout);
  const int64_t stride = first.size(1);
  const blockscale_activate_args args{.size = sizeof args,
                                      .experts = &experts,
                                      .rows = shape[0],
                                      .gate = products.gate,
                                      .gate_stride = stride,
                                      .up = products.up,
                                      .up_stride = stride,
                                      .slots = static_cast<const int32_t*>(data_of(own_slots)),
                                      .hidden = data_of(hidden),
                                      .grad_gate = grad ? grads.gate : nullptr,
                                      .grad_gate_stride = stride,
                                      .grad_up = grad ? grads.up : nullptr,
                                      .grad_up_stride = stride,
                                      .stream = stream_of(device)};
  check(blockscale_activate(&args));
  return {first_result, second_result};
}

constexpr std::array kOps{
    Op{"gather_rows", "(Tensor input, Tensor slots, int top_k, Tensor? weights, Tensor? others) -> (Tensor, Tensor)",
       TORCH_BOX(&gather_rows)},
    Op{"combine_rows", "(Tensor input, Tensor places, Tensor? weights) -> Tensor", TORCH_BOX(&combine_rows)},
    Op{"activate",
       "(Tensor first, Tensor? second, Tensor? slots, Tensor? grad, int layout, int function, float alpha, float "
       "limit, "
       "float up_offset, bool clamp_after, float situ_beta, float situ_linear_beta) -> (Tensor, Tensor)",
       TORCH_BOX(&activate)},
};

}  // namespace

BLOCKSCALE_REGISTER_OPS(kOps)

}  // namespace blockscale::shim
