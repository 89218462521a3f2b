#include "ops/moe.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "base/checked.h"
#include "base/limits.h"
#include "ops/expert_activation.h"
#include "ops/launch.h"

namespace blockscale {
namespace {

// A shared expert joins the routed ones, as some more of their width, if it is like them in all else.
bool shared_is_apart(const MoeDesc& desc) {
  const MoeShape& shape = desc.shape;
  // Rounded to INT8, each piece of a row would get a unit of its own.
  const int64_t most_pieces =
      desc.input_quant == InputQuant::kInt8 && desc.format == Format::kNvfp4 ? 1 : kMaxSharedExperts;
  return shape.shared_intermediate > 0 && (shape.shared_intermediate % shape.intermediate != 0 ||
                                           shape.shared_intermediate > most_pieces * shape.intermediate ||
                                           desc.shared_format.value_or(desc.format) != desc.format ||
                                           desc.shared_activation().limit != desc.activation.limit);
}

// A layer of nothing but the shared expert.
Problem shared_problem_of(const MoeDesc& desc) {
  Problem problem = problem_of(desc);
  problem.format = desc.shared_format.value_or(desc.format);
  problem.input_quant = input_quant_for_shared(desc.input_quant, problem.format);
  problem.n = desc.shape.shared_intermediate;
  problem.groups = problem.top_k = 0;
  problem.shared_experts = 1;
  return problem;
}

void check_shared_expert(const MoeDesc& desc) {
  const Format format = desc.shared_format.value_or(desc.format);
  check_weight_format(format, "shared_format");
  check_range(desc.shape.shared_intermediate, 0, kMaxSharedExperts * kMaxDimension, "shared_intermediate");
  if (!shared_is_apart(desc)) return;
  check_blocked_length(desc.shape.hidden, format, "hidden");
  check_blocked_length(desc.shape.shared_intermediate, format, "shared_intermediate");
  if (const float limit = desc.shared_activation().limit; std::isnan(limit) || limit <= 0) {
    fail(Status::kInvalidArgument, "shared_swiglu_limit is {}, but must be positive", limit);
  }
}

void check_expert(const Expert& expert, size_t index, int64_t width, const Problem& layer, const Device& device) {
  const LinearSpec inward{layer.format, width, layer.k, layer.has_bias};
  const LinearSpec outward{layer.format, layer.k, width, layer.has_bias};
  if (layer.gated) {
    if (expert.gate.weight.rows == 0 && expert.gate.weight.cols == 0) {
      fail(Status::kInvalidArgument, "experts[{}].gate is null, but the plan is for experts that have a gate", index);
    }
    check_linear(expert.gate, inward, device, fmt::format("experts[{}].gate", index));
  } else if (expert.gate.weight.rows != 0) {
    fail(Status::kInvalidArgument, "experts[{}] has a gate, but the plan is for experts without one", index);
  }
  check_linear(expert.up, inward, device, fmt::format("experts[{}].up", index));
  check_linear(expert.down, outward, device, fmt::format("experts[{}].down", index));
}

// The groups of the first product, then those of the second. `first` numbers the experts for errors.
std::vector<Group> groups_of(const Problem& layer, std::span<const Expert> experts, size_t first,
                             const Device& device) {
  std::vector<Group> groups;
  std::vector<Group> down_groups;
  for (size_t index = 0; index < experts.size(); ++index) {
    const Expert& expert = experts[index];
    const int64_t pieces = static_cast<int64_t>(index) < layer.groups ? 1 : layer.shared_experts;
    check_expert(expert, first + index, pieces * layer.n, layer, device);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      groups.push_back(layer.gated ? Group::gated(layer.gate_up_shape(), expert.gate, expert.up, piece)
                                   : Group::ungated(layer.gate_up_shape(), expert.up, piece));
      down_groups.push_back(Group::plain(layer.down_shape(), expert.down, piece));
    }
  }
  groups.insert(groups.end(), down_groups.begin(), down_groups.end());
  return groups;
}

}  // namespace

Problem problem_of(const MoeDesc& desc) {
  const MoeShape& shape = desc.shape;
  check_weight_format(desc.format, "format");
  check_float(desc.dtype, "dtype");
  check_input_quant(desc.input_quant, desc.format);
  check_static_scale(desc.input_quant, desc.static_scales.input, "input_scale");
  check_static_scale(desc.input_quant, desc.static_scales.hidden, "hidden_scale");
  check_range(shape.experts, 1, kMaxExperts, "experts");
  // It may exceed `experts`: a rank that holds a few of a layer's experts still sees every slot.
  check_range(shape.top_k, 1, kMaxTopK, "top_k");
  check_blocked_length(shape.hidden, desc.format, "hidden");
  check_blocked_length(shape.intermediate, desc.format, "intermediate");
  check_activation(desc.activation, desc.has_bias);
  check_shared_expert(desc);
  return {.op = Op::kMoe,
          .format = desc.format,
          .dtype = desc.dtype,
          .n = shape.intermediate,
          .k = shape.hidden,
          .groups = shape.experts,
          .top_k = shape.top_k,
          .shared_experts = shared_is_apart(desc) ? 0 : shape.shared_intermediate / shape.intermediate,
          .has_bias = desc.has_bias,
          .input_quant = desc.input_quant,
          .function = desc.activation.function,
          .gated = desc.activation.gated,
          .static_scales = desc.static_scales};
}

MoePlan::MoePlan(const Device& device, const Problem& problem, const ExpertActivation& activation,
                 std::string_view forced_kernel, bool batch_invariant)
    : Plan(device, problem, forced_kernel, batch_invariant), activation_(for_kernels(activation)) {}

MoePlan::MoePlan(const Device& device, const MoeDesc& desc, std::string_view forced_kernel)
    : MoePlan(device, problem_of(desc), desc.activation, forced_kernel, desc.batch_invariant) {
  if (!shared_is_apart(desc)) return;
  set_annex(std::make_shared<MoePlan>(
      MoePlan(device, shared_problem_of(desc), desc.shared_activation(), {}, desc.batch_invariant)));
}

PackedWeights MoePlan::pack(std::span<const Expert> experts, void* storage) const {
  const Problem& layer = problem();
  if (std::ssize(experts) != layer.groups + (has_shared_expert() ? 1 : 0)) {
    fail(Status::kInvalidArgument, "{} experts were given, but the plan needs {}{}", experts.size(), layer.groups,
         has_shared_expert() ? " and then the shared one" : "");
  }
  const cuda::DeviceScope scope(device().ordinal);
  if (annex() == nullptr) return pack_groups(groups_of(layer, experts, 0, device()), storage);
  const std::vector<Group> routed = groups_of(layer, experts.first(layer.groups), 0, device());
  return pack_groups(routed, storage, groups_of(annex()->problem(), experts.last(1), layer.groups, device()));
}

MoeArgs MoePlan::routed(const MoeArgs& args) const {
  const RouteArgs& router = *args.route;
  if (args.topk_ids != nullptr || args.topk_weights != nullptr) {
    fail(Status::kInvalidArgument, "route is given, so topk_ids and topk_weights must be null");
  }
  if (router.tokens != args.tokens || router.experts != problem().groups || router.top_k != problem().top_k) {
    fail(Status::kInvalidArgument, "route is for {} tokens and {} of {} experts, but the call for {} and {} of {}",
         router.tokens, router.top_k, router.experts, args.tokens, problem().top_k, problem().groups);
  }
  if (router.stream != args.stream) fail(Status::kInvalidArgument, "route.stream is not the call's stream");
  MoeArgs own = args;
  own.topk_ids = router.topk_ids;
  own.ids_dtype = DType::kI32;
  own.topk_weights = router.topk_weights;
  return own;
}

void MoePlan::check_routing(DType ids_dtype, bool has_shared_weights) const {
  if (has_shared_weights && !has_shared_expert()) {
    fail(Status::kInvalidArgument, "shared_weights was given, but the plan has no shared expert");
  }
  if (ids_dtype != DType::kI32 && ids_dtype != DType::kI64) {
    fail(Status::kInvalidArgument, "ids_dtype is {} ({}), but must be i32 or i64", static_cast<int>(ids_dtype),
         name_of(ids_dtype));
  }
}

MoeCall MoePlan::with_weights(MoeCall call, const PackedWeights& weights) const {
  call.activation = activation_;
  call.gate_up = weights.data;
  call.has_odd_rows = weights.has_odd_rows();
  call.down = weights.data + problem().all_groups() * weights.packing->group_bytes(problem().gate_up_shape());
  return call;
}

void MoePlan::run(const PackedWeights& weights, const MoeArgs& given) const {
  check_call(weights, given.tokens);
  const MoeArgs args = given.route != nullptr ? routed(given) : given;
  const RouteCall routing = args.route != nullptr ? checked_routing(*args.route) : RouteCall{};
  check_routing(args.ids_dtype, args.shared_weights != nullptr);
  if (args.tokens == 0) return;

  const Problem layer = problem_at(args.tokens);
  const int64_t element_bytes = dtype_bytes(layer.dtype);
  const Operand input("input", args.input, element_bytes, layer.m, layer.k, args.input_stride, alignment_bytes());
  const Operand output("output", args.output, element_bytes, layer.m, layer.k, args.output_stride, alignment_bytes());
  const Operand ids("topk_ids", args.topk_ids, dtype_bytes(args.ids_dtype), layer.m, layer.top_k);
  const Operand factors("topk_weights", args.topk_weights, sizeof(float), layer.m, layer.top_k);
  const Operand shared("shared_weights", args.shared_weights, sizeof(float), 1,
                       args.shared_weights != nullptr ? layer.m : 0);
  const Operand packed("the weights", weights.data, 1, 1, weights.bytes);
  const Operand logits("logits", routing.logits, dtype_bytes(routing.logits_dtype),
                       routing.logits != nullptr ? layer.m : 0, layer.groups, routing.logits_stride);
  const Operand choice_bias("choice_bias", routing.choice_bias, sizeof(float), 1,
                            routing.choice_bias != nullptr ? layer.groups : 0);
  if (args.route != nullptr) {
    for (const Operand& written : {ids, factors}) written.check_apart_from({input, shared, packed});
  }
  const auto check_chunks = [&](const MoePlan& plan, const PackedWeights& own) {
    const Chunks chunks = plan.chunks_within(own, layer.m, args.workspace.bytes);
    const Operand workspace =
        plan.checked_workspace(args.workspace, chunks.tokens, plan.workspace_of(*chunks.kernel, chunks.tokens));
    output.check_apart_from({input, ids, factors, shared, logits, choice_bias, packed, workspace});
    workspace.check_apart_from({input, ids, factors, shared, logits, choice_bias, packed});
    return chunks;
  };
  const Chunks chunks = check_chunks(*this, weights);

  MoeCall call{.input = args.input,
               .input_stride = input.stride(),
               .output = args.output,
               .output_stride = output.stride(),
               .topk_ids = args.topk_ids,
               .ids_dtype = args.ids_dtype,
               .topk_weights = args.topk_weights,
               .shared_weights = args.shared_weights,
               .workspace = static_cast<std::byte*>(args.workspace.data),
               .stream = args.stream};
  if (const auto* const shared_plan = static_cast<const MoePlan*>(annex())) {
    const PackedWeights shared_weights = weights.annex_weights();
    shared_plan->launch_chunks(shared_weights, layer.m, check_chunks(*shared_plan, shared_weights), call);
    call.adds_to_output = true;
  }
  if (args.route != nullptr) {
    const Kernel& kernel = *chunks.kernel;
    if (chunks.tokens == layer.m && kernel.routes != nullptr && kernel.routes(layer, routing.router)) {
      call.route = routing;
    } else {
      route(device(), *args.route);
    }
  }
  launch_chunks(weights, layer.m, chunks, call);
}

void MoePlan::launch_chunks(const PackedWeights& weights, int64_t tokens, const Chunks& chunks, MoeCall call) const {
  const Problem& layer = problem();
  const int64_t element_bytes = dtype_bytes(layer.dtype);
  call = with_weights(call, weights);
  for (int64_t first = 0; first < tokens; first += chunks.tokens) {
    MoeCall part = call;
    part.input = static_cast<const std::byte*>(call.input) + first * call.input_stride * element_bytes;
    part.output = static_cast<std::byte*>(call.output) + first * call.output_stride * element_bytes;
    part.topk_ids = static_cast<const std::byte*>(call.topk_ids) + first * layer.top_k * dtype_bytes(call.ids_dtype);
    part.topk_weights += first * layer.top_k;
    if (call.shared_weights != nullptr) part.shared_weights += first;
    launch(*chunks.kernel, &Kernel::moe, problem_at(std::min(chunks.tokens, tokens - first)), device(), part);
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
