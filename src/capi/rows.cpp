// blockscale/rows.h.
#include "blockscale/rows.h"

#include "capi/boundary.h"
#include "ops/rows.h"

using namespace blockscale;
using namespace blockscale::capi;

namespace {

blockscale_status move_rows(void (*move)(const Device&, const RowsShape&, RowsCall), const blockscale_rows_args* args) {
  return guard([&] {
    const blockscale_rows_args call = read_sized(args, "args");
    move(device_of(call.device), {static_cast<DType>(call.dtype), call.rows, call.width},
         {.tokens = call.tokens,
          .top_k = call.top_k,
          .input = call.input,
          .input_stride = call.input_stride,
          .output = call.output,
          .output_stride = call.output_stride,
          .indices = call.indices,
          .weights = call.weights,
          .others = call.others,
          .others_stride = call.others_stride,
          .dots = call.dots,
          .stream = call.stream});
  });
}

}  // namespace

blockscale_status blockscale_gather_rows(const blockscale_rows_args* args) { return move_rows(gather_rows, args); }
blockscale_status blockscale_combine_rows(const blockscale_rows_args* args) { return move_rows(combine_rows, args); }

blockscale_status blockscale_activate(const blockscale_activate_args* args) {
  return guard([&] {
    const blockscale_activate_args call = read_sized(args, "args");
    const blockscale_moe_desc experts = read_sized(call.experts, "experts");
    activate(device_of(experts.device), {static_cast<DType>(experts.dtype), call.rows, experts.intermediate},
             activation_of(experts),
             {.gate = call.gate,
              .gate_stride = call.gate_stride,
              .up = call.up,
              .up_stride = call.up_stride,
              .slots = call.slots,
              .hidden = call.hidden,
              .hidden_stride = call.hidden_stride,
              .grad_gate = call.grad_gate,
              .grad_gate_stride = call.grad_gate_stride,
              .grad_up = call.grad_up,
              .grad_up_stride = call.grad_up_stride,
              .stream = call.stream});
  });
}
