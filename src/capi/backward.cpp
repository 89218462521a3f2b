// blockscale/backward.h.
#include "blockscale/backward.h"

#include "capi/plans.h"
#include "ops/backward.h"

using namespace blockscale;
using namespace blockscale::capi;

blockscale_status blockscale_backward_workspace_bytes(const blockscale_plan* plan, const blockscale_weights* weights,
                                                      int64_t rows, int64_t* bytes) {
  return guard([&] {
    required(bytes, "bytes") = backward_workspace_bytes(any_plan(plan), required(weights, "weights").packed, rows);
  });
}

blockscale_status blockscale_gemm_backward(const blockscale_plan* plan, const blockscale_gemm_backward_args* args) {
  return guard([&] {
    const blockscale_gemm_backward_args call = read_sized(args, "args");
    backward(gemm_plan(plan), required(call.weights, "weights").packed,
             {.m = call.m,
              .grad_output = call.grad_output,
              .grad_output_stride = call.grad_output_stride,
              .grad_input = call.grad_input,
              .grad_input_stride = call.grad_input_stride,
              .group_sizes = call.group_sizes,
              .workspace = {call.workspace, call.workspace_bytes},
              .stream = call.stream});
  });
}

blockscale_status blockscale_moe_backward(const blockscale_plan* plan, const blockscale_moe_backward_args* args) {
  return guard([&] {
    const blockscale_moe_backward_args call = read_sized(args, "args");
    check_reserved(call.reserved, "args");
    backward(moe_plan(plan), required(call.weights, "weights").packed,
             {.tokens = call.tokens,
              .input = call.input,
              .input_stride = call.input_stride,
              .topk_ids = call.topk_ids,
              .ids_dtype = ids_dtype_of(call.ids_dtype),
              .topk_weights = call.topk_weights,
              .shared_weights = call.shared_weights,
              .grad_output = call.grad_output,
              .grad_output_stride = call.grad_output_stride,
              .grad_input = call.grad_input,
              .grad_input_stride = call.grad_input_stride,
              .grad_topk_weights = call.grad_topk_weights,
              .grad_shared_weights = call.grad_shared_weights,
              .workspace = {call.workspace, call.workspace_bytes},
              .stream = call.stream});
  });
}
