#include "ops/gemm.h"

#include "base/checked.h"
#include "base/environment.h"
#include "base/limits.h"
#include "ops/launch.h"

namespace blockscale {
namespace {

// For debugging: it waits for the stream.
void check_group_sizes(const Problem& gemm, const Device& device, const GemmArgs& args) {
  if (!device.is_cpu()) {
    const cuda::DeviceScope scope(device.ordinal);
    if (!cuda::finish_unless_captured(args.stream)) return;
  }
  std::vector<int32_t> sizes(gemm.groups);
  copy_bytes(device, sizes.data(), args.group_sizes, gemm.groups * int64_t{sizeof(int32_t)});
  int64_t rows = 0;
  for (size_t group = 0; group < sizes.size(); ++group) {
    if (sizes[group] < 0)
      fail(Status::kInvalidArgument, "group_sizes[{}] is {}, but must not be negative", group, sizes[group]);
    rows += sizes[group];
  }
  if (rows > gemm.m) fail(Status::kInvalidArgument, "group_sizes add up to {}, but m is {}", rows, gemm.m);
}

}  // namespace

Problem problem_of(const GemmDesc& desc) {
  check_weight_format(desc.format, "format");
  check_float(desc.dtype, "dtype");
  check_input_quant(desc.input_quant, desc.format);
  check_static_scale(desc.input_quant, desc.input_scale, "input_scale");
  check_range(desc.n, 0, kMaxDimension, "n");
  check_blocked_length(desc.k, desc.format, "k");
  check_range(desc.groups, 0, kMaxExperts, "groups");
  const bool grouped = desc.groups > 0;
  return {.op = grouped ? Op::kGroupedGemm : Op::kGemm,
          .format = desc.format,
          .dtype = desc.dtype,
          .n = desc.n,
          .k = desc.k,
          .groups = grouped ? desc.groups : 1,
          .has_bias = desc.has_bias,
          .input_quant = desc.input_quant,
          .static_scales = {.input = desc.input_scale}};
}

GemmPlan::GemmPlan(const Device& device, const GemmDesc& desc, std::string_view forced_kernel)
    : Plan(device, problem_of(desc), forced_kernel, desc.batch_invariant),
      checks_group_sizes_(desc.groups > 0 && is_switched_on("BLOCKSCALE_CHECK_GROUP_SIZES")) {}

PackedWeights GemmPlan::pack(std::span<const Linear> linears, void* storage) const {
  const Problem& gemm = problem();
  if (std::ssize(linears) != gemm.groups) {
    fail(Status::kInvalidArgument, "{} linears were given, but the plan needs {}", linears.size(), gemm.groups);
  }
  const cuda::DeviceScope scope(device().ordinal);
  std::vector<Group> groups;
  for (size_t index = 0; index < linears.size(); ++index) {
    check_linear(linears[index], {gemm.format, gemm.n, gemm.k, gemm.has_bias}, device(),
                 fmt::format("linears[{}]", index));
    if (gemm.n > 0) groups.push_back(Group::plain(gemm.gemm_shape(), linears[index]));
  }
  return pack_groups(groups, storage);
}

void GemmPlan::run(const PackedWeights& weights, const GemmArgs& args) const {
  const Kernel& kernel = kernel_for(weights, args.m);
  if (args.m == 0 || problem().n == 0) return;

  const Problem gemm = problem_at(args.m);
  const bool grouped = gemm.op == Op::kGroupedGemm;
  if (!grouped && args.group_sizes != nullptr) {
    fail(Status::kInvalidArgument, "group_sizes was given, but the plan is for a dense GEMM");
  }
  const int64_t element_bytes = dtype_bytes(gemm.dtype);
  const Operand input("input", args.input, element_bytes, gemm.m, gemm.k, args.input_stride, alignment_bytes());
  LinearCombination linear = args.linear;
  if (linear.dtype == DType{}) linear.dtype = gemm.dtype;
  check_float(linear.dtype, "output_dtype");
  const Operand c("c", linear.c, dtype_bytes(linear.dtype), linear.beta != 0 ? gemm.m : 0, gemm.n, linear.c_stride);
  linear.c_stride = c.stride();
  const Operand output("output", args.output, dtype_bytes(linear.dtype), gemm.m, gemm.n, args.output_stride);
  const Operand sizes("group_sizes", args.group_sizes, sizeof(int32_t), 1, grouped ? gemm.groups : 0);
  const Operand packed("the weights", weights.data, 1, 1, weights.bytes);
  const Operand workspace = checked_workspace(args.workspace, gemm.m, workspace_bytes(gemm.m));
  output.check_apart_from({input, sizes, packed, workspace});
  workspace.check_apart_from({input, sizes, packed, c});
  if (linear.c != args.output || c.stride() != output.stride()) output.check_apart_from({c});
  std::optional<QuantizeArgs> quantizing;
  if (args.scaled_output) {
    check_scaled_shape(*args.scaled_output, gemm.m, gemm.n);
    quantizing = checked_quantizing(*args.scaled_output, {args.output, output.stride(), linear.dtype}, workspace,
                                    device(), args.stream);
  }
  if (checks_group_sizes_) check_group_sizes(gemm, device(), args);

  launch(kernel, &Kernel::gemm, gemm, device(),
         GemmCall{.input = args.input,
                  .input_stride = input.stride(),
                  .output = args.output,
                  .output_stride = output.stride(),
                  .group_sizes = args.group_sizes,
                  .weights = weights.data,
                  .workspace = static_cast<std::byte*>(args.workspace.data),
                  .stream = args.stream,
                  .linear = linear,
                  .has_odd_rows = weights.has_odd_rows()});
  if (quantizing) quantize(device(), *quantizing);
}

}  // namespace blockscale
