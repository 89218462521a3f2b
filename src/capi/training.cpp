// blockscale/matmul.h and blockscale/norm.h.
#include <vector>

#include "base/checked.h"
#include "base/limits.h"
#include "blockscale/matmul.h"
#include "blockscale/norm.h"
#include "capi/boundary.h"
#include "ops/matmul.h"
#include "ops/norm.h"

using namespace blockscale;
using namespace blockscale::capi;

namespace {

static_assert(static_cast<int>(NormKind::kLayer) == BLOCKSCALE_LAYER_NORM &&
              static_cast<int>(NormKind::kNone) == BLOCKSCALE_NO_NORM);

// Calls use(device, args).
template <class Use>
void with_matmul_args(const blockscale_matmul_args* args, Use use) {
  const blockscale_matmul_args call = read_sized(args, "args");
  check_reserved(call.reserved, "args");
  check_range(call.count, 0, kMaxExperts, "count");
  std::vector<MatmulOperands> products;
  std::vector<ScaledOutput> scaled_outputs;
  for (int64_t index = 0; index < call.count; ++index) {
    const blockscale_product product = read_element(call.products, index, "products", "product");
    products.push_back({.a = oriented<InputMatrix>(product.a, product.a_columnwise != 0, "a"),
                        .b = oriented<InputMatrix>(product.b, product.b_columnwise != 0, "b"),
                        .alpha = product.alpha != nullptr ? *product.alpha : 1,
                        .beta = static_cast<float>(product.beta),
                        .c = product.c,
                        .c_stride = product.c_stride,
                        .bias = product.bias,
                        .output = product.output,
                        .output_stride = product.output_stride,
                        .a_values = static_cast<DType>(product.a_unquantized),
                        .b_values = static_cast<DType>(product.b_unquantized),
                        .groups = product.groups,
                        .group_sizes = product.group_sizes});
    check_reserved(product.reserved, "product");
    if (product.scaled_output != nullptr)
      scaled_outputs.push_back(scaled_output_of(product.scaled_output, product.recipe, index));
  }
  use(device_of(call.device), MatmulArgs{static_cast<DType>(call.dtype), products, call.workspace, call.workspace_bytes,
                                         call.stream, scaled_outputs, call.may_fold != 0});
}

NormBackwardArgs backward_args(const blockscale_norm_backward_args& call) {
  return {.dtype = static_cast<DType>(call.dtype),
          .rows = call.rows,
          .cols = call.cols,
          .workspace_bytes = call.workspace_bytes,
          .call = {.norm = {static_cast<NormKind>(call.kind), call.zero_centered_gamma != 0},
                   .input = call.input,
                   .input_stride = call.input_stride,
                   .gamma = call.gamma,
                   .rsigma = call.rsigma,
                   .mean = call.mean,
                   .grad_output = call.grad_output,
                   .grad_output_stride = call.grad_output_stride,
                   .grad_input = call.grad_input,
                   .grad_input_stride = call.grad_input_stride,
                   .grad_gamma = call.grad_gamma,
                   .grad_beta = call.grad_beta,
                   .workspace = static_cast<std::byte*>(call.workspace),
                   .stream = call.stream}};
}

}  // namespace

blockscale_status blockscale_matmul_workspace_bytes(const blockscale_matmul_args* args, int64_t* bytes) {
  return guard([&] {
    with_matmul_args(args, [&](const Device& device, const MatmulArgs& call) {
      required(bytes, "bytes") = matmul_workspace_bytes(device, call);
    });
  });
}

blockscale_status blockscale_matmul(const blockscale_matmul_args* args) {
  return guard(
      [&] { with_matmul_args(args, [](const Device& device, const MatmulArgs& call) { matmul(device, call); }); });
}

blockscale_status blockscale_norm(const blockscale_norm_args* args) {
  return guard([&] {
    const blockscale_norm_args theirs = read_sized(args, "args");
    NormArgs ours{.dtype = static_cast<DType>(theirs.dtype),
                  .rowwise = theirs.rowwise != nullptr,
                  .columnwise = theirs.columnwise != nullptr,
                  .call = {.norm = {static_cast<NormKind>(theirs.kind), theirs.zero_centered_gamma != 0,
                                    theirs.f32_intermediate != 0},
                           .input = theirs.input,
                           .input_stride = theirs.input_stride,
                           .residual = theirs.residual,
                           .residual_stride = theirs.residual_stride,
                           .sum = theirs.sum,
                           .sum_stride = theirs.sum_stride,
                           .gamma = theirs.gamma,
                           .beta = theirs.beta,
                           .rsigma = theirs.rsigma,
                           .mean = theirs.mean,
                           .stream = theirs.stream,
                           .output = theirs.output,
                           .output_stride = theirs.output_stride},
                  .rows = theirs.rows,
                  .cols = theirs.cols};
    if (theirs.recipe != 0) ours.recipe = static_cast<Recipe>(theirs.recipe);
    if (theirs.epsilon != 0) ours.call.norm.epsilon = static_cast<float>(theirs.epsilon);
    if (ours.rowwise) ours.call.rowwise = oriented<OutputMatrix>(theirs.rowwise, false, "rowwise");
    if (ours.columnwise) ours.call.columnwise = oriented<OutputMatrix>(theirs.columnwise, true, "columnwise");
    norm(device_of(theirs.device), ours);
  });
}

blockscale_status blockscale_norm_backward_workspace_bytes(const blockscale_norm_backward_args* args, int64_t* bytes) {
  return guard([&] {
    const blockscale_norm_backward_args call = read_sized(args, "args");
    required(bytes, "bytes") = norm_backward_workspace_bytes(device_of(call.device), backward_args(call));
  });
}

blockscale_status blockscale_norm_backward(const blockscale_norm_backward_args* args) {
  return guard([&] {
    const blockscale_norm_backward_args call = read_sized(args, "args");
    norm_backward(device_of(call.device), backward_args(call));
  });
}
