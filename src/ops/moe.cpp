#include "ops/moe.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "base/checked.h"
#include "base/limits.h"
#include "ops/launch.h"

namespace blockscale {
namespace {

void check_activation(const ExpertActivation& activation) {
  const ActivationInfo* const info = find_activation(activation.function);
  if (info == nullptr) {
    fail(Status::kInvalidArgument, "activation_function is {}, which is no activation function",
         static_cast<int>(activation.function));
  }
  if (!info->takes_alpha && activation.alpha != 1)
    fail(Status::kInvalidArgument, "swiglu_alpha is {}, but {} has no alpha", activation.alpha, info->name);
  if (!std::isfinite(activation.alpha))
    fail(Status::kInvalidArgument, "swiglu_alpha is {}, but must be finite", activation.alpha);
  if (std::isnan(activation.limit) || activation.limit <= 0) {
    fail(Status::kInvalidArgument, "swiglu_limit is {}, but must be positive", activation.limit);
  }
  if (!std::isfinite(activation.up_offset)) {
    fail(Status::kInvalidArgument, "swiglu_up_offset is {}, but must be finite", activation.up_offset);
  }
}

void check_expert(const Expert& expert, size_t index, int64_t width, const Problem& layer, const Device& device) {
  const LinearSpec inward{layer.format, width, layer.k, layer.has_bias};
  const LinearSpec outward{layer.format, layer.k, width, layer.has_bias};
  check_linear(expert.gate, inward, device, fmt::format("experts[{}].gate", index));
  check_linear(expert.up, inward, device, fmt::format("experts[{}].up", index));
  check_linear(expert.down, outward, device, fmt::format("experts[{}].down", index));
}

}  // namespace

Problem problem_of(const MoeDesc& desc) {
  const MoeShape& shape = desc.shape;
  check_format(desc.format, "format");
  check_float(desc.dtype, "dtype");
  check_input_quant(desc.input_quant, desc.format);
  check_range(shape.experts, 1, kMaxExperts, "experts");
  // It may exceed `experts`: a rank that holds a few of a layer's experts still sees every slot.
  check_range(shape.top_k, 1, kMaxTopK, "top_k");
  check_blocked_length(shape.hidden, desc.format, "hidden");
  check_blocked_length(shape.intermediate, desc.format, "intermediate");
  check_range(shape.shared_intermediate, 0, kMaxSharedExperts * shape.intermediate, "shared_intermediate");
  if (shape.shared_intermediate % shape.intermediate != 0) {
    fail(Status::kUnsupported, "shared_intermediate is {}, but must be a multiple of intermediate, {}",
         shape.shared_intermediate, shape.intermediate);
  }
  check_activation(desc.activation);
  return {.op = Op::kMoe,
          .format = desc.format,
          .dtype = desc.dtype,
          .n = shape.intermediate,
          .k = shape.hidden,
          .groups = shape.experts,
          .top_k = shape.top_k,
          .shared_experts = shape.shared_intermediate / shape.intermediate,
          .has_bias = desc.has_bias,
          .input_quant = desc.input_quant,
          .function = desc.activation.function,
          .gated = desc.activation.gated};
}

MoePlan::MoePlan(const Device& device, const MoeDesc& desc, std::string_view forced_kernel)
    : Plan(device, problem_of(desc), forced_kernel, desc.batch_invariant), activation_(desc.activation) {}

PackedWeights MoePlan::pack(std::span<const Expert> experts, void* storage) const {
  const Problem& layer = problem();
  const bool has_shared = layer.shared_experts > 0;
  if (std::ssize(experts) != layer.groups + (has_shared ? 1 : 0)) {
    fail(Status::kInvalidArgument, "{} experts were given, but the plan needs {}{}", experts.size(), layer.groups,
         has_shared ? " and then the shared one" : "");
  }
  const cuda::DeviceScope scope(device().ordinal);
  std::vector<Group> groups;
  std::vector<Group> down_groups;
  for (size_t index = 0; index < experts.size(); ++index) {
    const Expert& expert = experts[index];
    const int64_t pieces = static_cast<int64_t>(index) < layer.groups ? 1 : layer.shared_experts;
    check_expert(expert, index, pieces * layer.n, layer, device());
    for (int64_t piece = 0; piece < pieces; ++piece) {
      groups.push_back(Group::gated(layer.gate_up_shape(), expert.gate, expert.up, piece));
      down_groups.push_back(Group::plain(layer.down_shape(), expert.down, piece));
    }
  }
  groups.insert(groups.end(), down_groups.begin(), down_groups.end());
  return pack_groups(groups, storage);
}

void MoePlan::run(const PackedWeights& weights, const MoeArgs& args) const {
  check_call(weights, args.tokens);
  if (args.ids_dtype != DType::kI32 && args.ids_dtype != DType::kI64) {
    fail(Status::kInvalidArgument, "ids_dtype is {} ({}), but must be i32 or i64", static_cast<int>(args.ids_dtype),
         name_of(args.ids_dtype));
  }
  if (args.tokens == 0) return;

  const Problem layer = problem_at(args.tokens);
  const int64_t element_bytes = dtype_bytes(layer.dtype);
  const Operand input("input", args.input, element_bytes, layer.m, layer.k, args.input_stride, alignment_bytes());
  const Operand output("output", args.output, element_bytes, layer.m, layer.k, args.output_stride, alignment_bytes());
  const Operand ids("topk_ids", args.topk_ids, dtype_bytes(args.ids_dtype), layer.m, layer.top_k);
  const Operand factors("topk_weights", args.topk_weights, sizeof(float), layer.m, layer.top_k);
  const Operand packed("the weights", weights.data, 1, 1, weights.bytes);
  const auto [kernel, chunk] = chunks_within(weights, layer.m, args.workspace.bytes);
  const Operand workspace = checked_workspace(args.workspace, chunk, workspace_of(*kernel, chunk));
  output.check_apart_from({input, ids, factors, packed, workspace});
  workspace.check_apart_from({input, ids, factors, packed});

  for (int64_t first = 0; first < layer.m; first += chunk) {
    const int64_t tokens = std::min(chunk, layer.m - first);
    launch(*kernel, &Kernel::moe, problem_at(tokens), device(),
           MoeCall{.input = static_cast<const std::byte*>(args.input) + first * input.stride() * element_bytes,
                   .input_stride = input.stride(),
                   .output = static_cast<std::byte*>(args.output) + first * output.stride() * element_bytes,
                   .output_stride = output.stride(),
                   .topk_ids =
                       static_cast<const std::byte*>(args.topk_ids) + first * layer.top_k * dtype_bytes(args.ids_dtype),
                   .ids_dtype = args.ids_dtype,
                   .topk_weights = args.topk_weights + first * layer.top_k,
                   .activation = activation_,
                   .gate_up = weights.data,
                   .down = weights.data + layer.all_groups() * weights.packing->group_bytes(layer.gate_up_shape()),
                   .workspace = static_cast<std::byte*>(args.workspace.data),
                   .stream = args.stream});
  }
}

// Each chunk reads the weights again, so a kernel's are as few as fit, and even. Even so, a hungry kernel in several
// chunks can be far quicker than a frugal one in one.
Chunks MoePlan::chunks_within(const PackedWeights& weights, int64_t tokens, int64_t bytes) const {
  const Kernel& quickest = kernel_for(weights, tokens);
  if (workspace_of(quickest, tokens) <= bytes) return {&quickest, tokens};

  const auto kernels = readers_of(weights);
  Chunks best{std::ranges::min(kernels, {}, [&](const Kernel* kernel) { return workspace_of(*kernel, 1); }), 1};
  std::optional<Estimate> least;
  for (const Kernel* kernel : kernels) {
    const int64_t most = most_tokens_within(*kernel, tokens, bytes);
    if (most == 0) continue;
    const int64_t count = ceil_div(tokens, most);
    const int64_t each = ceil_div(tokens, count);
    Estimate estimate = estimate_of(*kernel, problem_at(each), device());
    if (estimate.us) *estimate.us *= static_cast<double>(count);
    if (!least || estimate < *least) {
      best = {kernel, each};
      least = estimate;
    }
  }
  return best;
}

int64_t MoePlan::most_tokens_within(const Kernel& kernel, int64_t tokens, int64_t bytes) const {
  int64_t most = 0;
  for (int64_t step = std::bit_floor(static_cast<uint32_t>(tokens)); step > 0; step /= 2) {
    if (most + step <= tokens && workspace_of(kernel, most + step) <= bytes) most += step;
  }
  return most;
}

}  // namespace blockscale
