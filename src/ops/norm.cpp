#include "ops/norm.h"

#include <array>

#include "base/checked.h"
#include "base/limits.h"
#include "ops/launch.h"
#include "ops/oriented_operand.h"
#include "ops/quantize.h"

namespace blockscale {
namespace {

// Makes operands of one [rows, cols] problem. Those that are not `used` are empty.
struct Shape {
  DType dtype;
  int64_t rows;
  int64_t cols;
  int64_t alignment_bytes;

  Shape(const Device& device, DType type, int64_t row_count, int64_t col_count)
      : dtype(type), rows(row_count), cols(col_count), alignment_bytes(device.is_cpu() ? 1 : 16) {}

  // Also makes the stride explicit.
  Operand matrix(std::string_view name, const void* data, int64_t& stride, bool used = true) const {
    const Operand operand(name, data, dtype_bytes(dtype), used ? rows : 0, cols, stride, alignment_bytes);
    stride = operand.stride();
    return operand;
  }
  Operand weights(std::string_view name, const void* data, bool used) const {
    return {name, data, dtype_bytes(dtype), used ? 1 : 0, cols, 0, alignment_bytes};
  }
};

Operand floats(std::string_view name, const float* data, int64_t count, bool used) {
  return {name, data, sizeof(float), used ? 1 : 0, count};
}

void check_kind(NormKind kind, NormKind last) {
  check_range(static_cast<int64_t>(kind), 0, static_cast<int64_t>(last), "kind");
}

void check_unused(const void* pointer, std::string_view name, bool used, std::string_view reason) {
  if (pointer != nullptr && !used) fail(Status::kInvalidArgument, "{} is given, but {}", name, reason);
}

void check_options(const NormCall& call) {
  const Norm& norm = call.norm;
  check_kind(norm.kind, NormKind::kNone);
  if (!is_finite(norm.epsilon) || norm.epsilon <= 0) {
    fail(Status::kInvalidArgument, "epsilon is {}, but must be positive and finite", norm.epsilon);
  }
  const bool normalises = norm.kind != NormKind::kNone;
  check_unused(call.gamma, "gamma", normalises, "there is no norm");
  check_unused(call.rsigma, "rsigma", normalises, "there is no norm");
  check_unused(call.residual, "residual", normalises, "there is no norm");
  check_unused(call.beta, "beta", norm.kind == NormKind::kLayer, "only LayerNorm has one");
  check_unused(call.mean, "mean", norm.kind == NormKind::kLayer, "only LayerNorm has one");
  check_unused(call.sum, "sum", call.residual != nullptr, "there is no residual");
}

constexpr OutputMatrix kAbsent{.format = Format::kMxfp8E4m3};  // It must pass the checks in either orientation.

// Leaves an output that is not wanted empty, and returns one that is.
const OutputMatrix& check_outputs(const NormArgs& args, NormCall& call) {
  if (!args.rowwise && !args.columnwise) {
    fail(Status::kInvalidArgument, "rowwise and columnwise are both null, but one of them or output is needed");
  }
  if (!args.rowwise) call.rowwise = kAbsent;
  if (!args.columnwise) call.columnwise = kAbsent;
  call.rowwise.columnwise = false;
  call.columnwise.columnwise = true;
  const OutputMatrix& rows = call.rowwise;
  const OutputMatrix& cols = call.columnwise;
  check_oriented_shape(rows, "rowwise");
  check_oriented_shape(cols, "columnwise");
  if (args.rowwise && args.columnwise &&
      (rows.format != cols.format || rows.rows != cols.rows || rows.cols != cols.cols)) {
    fail(Status::kInvalidArgument, "rowwise is {} [{}, {}], but columnwise is {} [{}, {}]", name_of(rows.format),
         rows.rows, rows.cols, name_of(cols.format), cols.rows, cols.cols);
  }
  const OutputMatrix& output = args.rowwise ? rows : cols;
  check_recipe(args.recipe, output.format);
  check_global_scale_sense(args.recipe, output.global_scale);
  return output;
}

void check_pointers(const Shape& shape, NormCall& call, bool is_plain = false) {
  const bool normalises = call.norm.kind != NormKind::kNone;
  const bool adds = call.residual != nullptr;
  const Operand input = shape.matrix("input", call.input, call.input_stride);
  const Operand residual = shape.matrix("residual", call.residual, call.residual_stride, adds);
  const Operand sum = shape.matrix("sum", call.sum, call.sum_stride, adds);
  const Operand gamma = shape.weights("gamma", call.gamma, normalises);
  const Operand beta = shape.weights("beta", call.beta, call.beta != nullptr);
  const Operand output = shape.matrix("output", call.output, call.output_stride, is_plain);
  const Operand rsigma = floats("rsigma", call.rsigma, shape.rows, is_plain ? call.rsigma != nullptr : normalises);
  const Operand mean =
      floats("mean", call.mean, shape.rows, is_plain ? call.mean != nullptr : call.norm.kind == NormKind::kLayer);
  const OrientedOperand rows =
      check_oriented(call.rowwise, {"rowwise", "rowwise.codes", "rowwise.scales", "rowwise.global_scale"},
                     is_fp4(call.rowwise.format) ? 1 : shape.alignment_bytes);
  const OrientedOperand cols =
      check_oriented(call.columnwise, {"columnwise", "columnwise.codes", "columnwise.scales"}, shape.alignment_bytes);

  const std::array written{rows.codes, rows.scales, cols.codes, cols.scales, output, rsigma, mean};
  check_all_apart(written, {input, residual, sum, gamma, beta, rows.global_scale});
  sum.check_apart_from({gamma, beta, rows.global_scale});
  if (call.sum != call.input || call.sum_stride != call.input_stride) sum.check_apart_from({input});
  if (call.sum != call.residual || call.sum_stride != call.residual_stride) sum.check_apart_from({residual});
}

void check_plain_shape(int64_t rows, int64_t cols) {
  constexpr int64_t kNarrowestBlock = block_size(Format::kNvfp4);
  check_range(rows, 0, kMaxTokens, "rows");
  check_range(cols, kNarrowestBlock, kMaxDimension, "cols");
  if (cols % kNarrowestBlock != 0) {
    fail(Status::kInvalidArgument, "cols is {}, but must be a multiple of {}", cols, kNarrowestBlock);
  }
}

void plain_norm(const Device& device, const NormArgs& args, std::string_view forced_kernel) {
  if (args.rowwise || args.columnwise) {
    fail(Status::kInvalidArgument, "output, rows or cols is given, so rowwise and columnwise must be null");
  }
  NormCall call = args.call;
  call.rowwise = call.columnwise = kAbsent;
  check_kind(call.norm.kind, NormKind::kLayer);
  check_plain_shape(args.rows, args.cols);
  if (args.rows == 0) return;
  check_pointers({device, args.dtype, args.rows, args.cols}, call, true);
  const Problem problem{.op = Op::kPlainNorm, .dtype = args.dtype, .m = args.rows, .k = args.cols};
  select_and_launch(&Kernel::plain_norm, problem, device, call, forced_kernel);
}

Problem backward_problem(const NormBackwardArgs& args) {
  check_float(args.dtype, "dtype");
  check_kind(args.call.norm.kind, NormKind::kLayer);
  check_plain_shape(args.rows, args.cols);
  return {.op = Op::kNormBackward, .dtype = args.dtype, .m = args.rows, .k = args.cols};
}

}  // namespace

void norm(const Device& device, const NormArgs& args, std::string_view forced_kernel) {
  NormCall call = args.call;
  check_float(args.dtype, "dtype");
  check_options(call);
  if (call.output != nullptr || args.rows != 0 || args.cols != 0) return plain_norm(device, args, forced_kernel);
  const OutputMatrix& output = check_outputs(args, call);
  check_range(output.cols, block_size(output.format), kMaxDimension, "cols");
  if (output.rows == 0) return;
  check_pointers({device, args.dtype, output.rows, output.cols}, call);
  if (device.is_cpu() && output.global_scale.address != nullptr) check_given_global_scale(*output.global_scale.address);

  const Problem problem{.op = Op::kNorm,
                        .format = output.format,
                        .dtype = args.dtype,
                        .m = output.rows,
                        .k = output.cols,
                        .recipe = args.recipe};
  select_and_launch(&Kernel::norm, problem, device, call, forced_kernel);
}

int64_t norm_backward_workspace_bytes(const Device& device, const NormBackwardArgs& args,
                                      std::string_view forced_kernel) {
  const Problem problem = backward_problem(args);
  return fastest(supported_kernels(problem, device, forced_kernel), problem, device).workspace_bytes(problem, device);
}

void norm_backward(const Device& device, const NormBackwardArgs& args, std::string_view forced_kernel) {
  NormBackwardCall call = args.call;
  const Operand workspace =
      check_workspace(call.workspace, args.workspace_bytes, norm_backward_workspace_bytes(device, args, forced_kernel),
                      "blockscale_norm_backward_workspace_bytes");
  const bool centres = call.norm.kind == NormKind::kLayer;
  check_unused(call.mean, "mean", centres, "only LayerNorm has one");
  check_unused(call.grad_beta, "grad_beta", centres, "only LayerNorm has a beta");
  const Shape shape(device, args.dtype, args.rows, args.cols);
  const Operand input = shape.matrix("input", call.input, call.input_stride);
  const Operand grad_output = shape.matrix("grad_output", call.grad_output, call.grad_output_stride);
  const Operand gamma = shape.weights("gamma", call.gamma, true);
  const Operand rsigma = floats("rsigma", call.rsigma, args.rows, true);
  const Operand mean = floats("mean", call.mean, args.rows, centres);
  const std::array written{shape.matrix("grad_input", call.grad_input, call.grad_input_stride),
                           floats("grad_gamma", call.grad_gamma, args.cols, true),
                           floats("grad_beta", call.grad_beta, args.cols, call.grad_beta != nullptr), workspace};
  check_all_apart(written, {input, grad_output, gamma, rsigma, mean});
  select_and_launch(&Kernel::norm_backward, backward_problem(args), device, call, forced_kernel);
}

}  // namespace blockscale
