#include "ops/rows.h"

#include <array>
#include <limits>

#include "base/checked.h"
#include "base/limits.h"
#include "ops/expert_activation.h"
#include "ops/launch.h"
#include "ops/operand.h"

namespace blockscale {
namespace {

Problem checked_problem(Op op, const Device& device, const RowsShape& shape) {
  if (device.is_cpu()) fail(Status::kUnsupported, "device is the CPU, but only GPUs have {}", name_of(op));
  check_float(shape.dtype, "dtype");
  check_range(shape.rows, 0, std::numeric_limits<int32_t>::max(), "rows");
  check_range(shape.width, kRowRun, kMaxDimension, "width");
  if (shape.width % kRowRun != 0)
    fail(Status::kInvalidArgument, "width is {}, but must be a multiple of {}", shape.width, kRowRun);
  return {.op = op, .dtype = shape.dtype, .m = shape.rows, .k = shape.width};
}

// Also makes the stride explicit.
Operand matrix(std::string_view name, const void* data, DType dtype, int64_t rows, int64_t cols, int64_t& stride) {
  const Operand operand(name, data, dtype_bytes(dtype), rows, cols, stride);
  stride = operand.stride();
  return operand;
}

void check_pointers(const RowsShape& shape, RowsCall& call, bool gathers) {
  check_range(call.tokens, 0, kMaxTokens, "tokens");
  check_range(call.top_k, 1, kMaxTokens, "top_k");
  const int64_t slots = call.tokens * call.top_k;
  check_range(slots, 0, std::numeric_limits<int32_t>::max(), "tokens * top_k");
  const bool has_dots = call.others != nullptr || call.dots != nullptr;
  if (has_dots && !gathers) fail(Status::kInvalidArgument, "others or dots is given, but only gathering takes them");
  const Operand input =
      matrix("input", call.input, shape.dtype, gathers ? call.tokens : shape.rows, shape.width, call.input_stride);
  const Operand others =
      matrix("others", call.others, shape.dtype, has_dots ? shape.rows : 0, shape.width, call.others_stride);
  const Operand indices("indices", call.indices, sizeof(int32_t), 1, gathers ? shape.rows : slots);
  const Operand weights("weights", call.weights, sizeof(float), 1, call.weights != nullptr ? slots : 0);
  const std::array written{
      matrix("output", call.output, shape.dtype, gathers ? shape.rows : call.tokens, shape.width, call.output_stride),
      Operand("dots", call.dots, sizeof(float), 1, has_dots ? slots : 0)};
  check_all_apart(written, {input, others, indices, weights});
}

}  // namespace

void gather_rows(const Device& device, const RowsShape& shape, RowsCall call) {
  const Problem problem = checked_problem(Op::kGather, device, shape);
  check_pointers(shape, call, true);
  if (shape.rows != 0) select_and_launch(&Kernel::gather, problem, device, GatherCall{call});
}

void combine_rows(const Device& device, const RowsShape& shape, RowsCall call) {
  const Problem problem = checked_problem(Op::kCombine, device, shape);
  check_pointers(shape, call, false);
  if (call.tokens != 0) select_and_launch(&Kernel::combine, problem, device, CombineCall{call});
}

void activate(const Device& device, const RowsShape& shape, const ExpertActivation& activation, ActivationCall call) {
  const Problem problem = checked_problem(Op::kActivation, device, shape);
  check_activation(activation, false);
  if (activation.weighs_input)
    fail(Status::kUnsupported, "weights_on_input is set, but this call has no routing weights");
  if (!activation.gated && call.gate != nullptr)
    fail(Status::kInvalidArgument, "gate is given, but the experts have none");
  if (shape.rows == 0) return;
  call.activation = for_kernels(activation);

  const int64_t gate_cols = !activation.gated ? 0 : call.interleaves() ? 2 * shape.width : shape.width;
  const int64_t up_cols = call.interleaves() ? 0 : shape.width;
  const int64_t grad_rows = call.is_backward() ? shape.rows : 0;
  const Operand gate = matrix("gate", call.gate, shape.dtype, shape.rows, gate_cols, call.gate_stride);
  const Operand up = matrix("up", call.up, shape.dtype, shape.rows, up_cols, call.up_stride);
  const Operand slots("slots", call.slots, sizeof(int32_t), 1, call.slots != nullptr ? shape.rows : 0);
  const std::array written{
      matrix("hidden", call.hidden, shape.dtype, shape.rows, shape.width, call.hidden_stride),
      matrix("grad_gate", call.grad_gate, shape.dtype, grad_rows, gate_cols, call.grad_gate_stride),
      matrix("grad_up", call.grad_up, shape.dtype, grad_rows, up_cols, call.grad_up_stride)};
  check_all_apart(written, {gate, up, slots});
  select_and_launch(&Kernel::activation, problem, device, call);
}

}  // namespace blockscale
