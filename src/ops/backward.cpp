#include "ops/backward.h"

#include <algorithm>
#include <array>

#include "kernels/backward_call.h"
#include "ops/launch.h"
#include "ops/oriented_operand.h"

namespace blockscale {
namespace {

constexpr std::string_view kWorkspaceQuery = "blockscale_backward_workspace_bytes";

// The kernel that multiplies by the transpose of a plan's own weights.
struct Pass {
  Pass(const Plan& plan, const PackedWeights& weights, int64_t m, std::string_view forced_kernel = {})
      : device(plan.device()), problem(plan.problem_at(m)) {
    plan.check_call(weights, m);
    if (device.is_cpu()) fail(Status::kUnsupported, "the plan is for the CPU, but only GPUs have a backward pass");
    problem.op = problem.op == Op::kMoe ? Op::kMoeBackward : Op::kGemmBackward;
    std::vector<const Kernel*> kernels = supported_kernels(problem, device, forced_kernel);
    std::erase_if(kernels, [&](const Kernel* one) { return one->packing != weights.packing; });
    if (kernels.empty()) {
      fail(Status::kUnsupported, "the weights are packed as {}, which {} reads in a backward pass",
           weights.packing->name, forced_kernel.empty() ? "no kernel" : "another kernel");
    }
    kernel = &fastest(kernels, problem, device);
  }

  int64_t workspace_bytes() const { return kernel->workspace_bytes(problem, device); }

  template <class Call>
  void run(Launcher<Call> Kernel::* launcher, const Call& call) const {
    prepare(*kernel, problem, device);
    launch(*kernel, launcher, problem, device, call);
  }

  const Device& device;
  Problem problem;
  const Kernel* kernel = nullptr;
};

// The quickest of the plan's kernels that can run a layer's first product alone.
const cuda::GemmBackend& products_for(const Plan& plan, const PackedWeights& weights, int64_t tokens) {
  std::vector<const Kernel*> kernels;
  std::ranges::copy_if(plan.readers_of(weights), std::back_inserter(kernels),
                       [](const Kernel* kernel) { return kernel->products != nullptr; });
  if (kernels.empty()) {
    fail(Status::kUnsupported, "the plan has only kernel '{}', which cannot give a backward pass its first product",
         plan.readers_of(weights).front()->name);
  }
  return *fastest(kernels, plan.problem_at(tokens), plan.device()).products;
}

MoeBackwardCall completed(const MoePlan& plan, const PackedWeights& weights, int64_t tokens, MoeBackwardCall call) {
  call.layer = plan.with_weights(call.layer, weights);
  call.products = &products_for(plan, weights, tokens);
  return call;
}

}  // namespace

int64_t backward_workspace_bytes(const Plan& plan, const PackedWeights& weights, int64_t m) {
  const int64_t own = Pass(plan, weights, m).workspace_bytes();
  if (m == 0) return 0;
  return plan.annex() != nullptr ? std::max(own, Pass(*plan.annex(), weights.annex_weights(), m).workspace_bytes())
                                 : own;
}

void backward(const GemmPlan& plan, const PackedWeights& weights, const GemmBackwardArgs& args,
              std::string_view forced_kernel) {
  const Pass pass(plan, weights, args.m, forced_kernel);
  const Problem& gemm = plan.problem();
  const bool grouped = gemm.op == Op::kGroupedGemm;
  if (!grouped && args.group_sizes != nullptr) {
    fail(Status::kInvalidArgument, "group_sizes was given, but the plan is for a dense GEMM");
  }
  if (gemm.n == 0) fail(Status::kUnsupported, "the plan has n = 0, and so no output to take a gradient from");
  if (args.m == 0) return;

  const int64_t element_bytes = dtype_bytes(gemm.dtype);
  const int64_t alignment = pass.kernel->needs.alignment_bytes;
  const Operand grad_output("grad_output", args.grad_output, element_bytes, args.m, gemm.n, args.grad_output_stride,
                            alignment);
  const Operand grad_input("grad_input", args.grad_input, element_bytes, args.m, gemm.k, args.grad_input_stride,
                           alignment);
  const Operand sizes("group_sizes", args.group_sizes, sizeof(int32_t), 1, grouped ? gemm.groups : 0);
  const Operand packed("the weights", weights.data, 1, 1, weights.bytes);
  const Operand workspace =
      check_workspace(args.workspace.data, args.workspace.bytes, pass.workspace_bytes(), kWorkspaceQuery);
  grad_input.check_apart_from({grad_output, sizes, packed, workspace});
  workspace.check_apart_from({grad_output, sizes, packed});
  pass.run(&Kernel::gemm_backward, GemmBackwardCall{.grad_output = args.grad_output,
                                                    .grad_output_stride = grad_output.stride(),
                                                    .grad_input = args.grad_input,
                                                    .grad_input_stride = grad_input.stride(),
                                                    .group_sizes = args.group_sizes,
                                                    .weights = weights.data,
                                                    .workspace = static_cast<std::byte*>(args.workspace.data),
                                                    .stream = args.stream});
}

void backward(const MoePlan& plan, const PackedWeights& weights, const MoeBackwardArgs& args,
              std::string_view forced_kernel) {
  const Pass pass(plan, weights, args.tokens, forced_kernel);
  plan.check_routing(args.ids_dtype, args.shared_weights != nullptr || args.grad_shared_weights != nullptr);
  if (args.tokens == 0) return;

  const Problem& layer = pass.problem;
  const auto rows = [&](std::string_view name, const void* data, int64_t stride) {
    return Operand(name, data, dtype_bytes(layer.dtype), layer.m, layer.k, stride, pass.kernel->needs.alignment_bytes);
  };
  const auto if_given = [&](std::string_view name, const float* data, int64_t cols) {
    return Operand(name, data, sizeof(float), data != nullptr ? layer.m : 0, cols);
  };
  const Operand input = rows("input", args.input, args.input_stride);
  const Operand grad_output = rows("grad_output", args.grad_output, args.grad_output_stride);
  const Operand ids("topk_ids", args.topk_ids, dtype_bytes(args.ids_dtype), layer.m, layer.top_k);
  const Operand factors("topk_weights", args.topk_weights, sizeof(float), layer.m, layer.top_k);
  const Operand shared = if_given("shared_weights", args.shared_weights, 1);
  const Operand packed("the weights", weights.data, 1, 1, weights.bytes);
  const std::array written{rows("grad_input", args.grad_input, args.grad_input_stride),
                           if_given("grad_topk_weights", args.grad_topk_weights, layer.top_k),
                           if_given("grad_shared_weights", args.grad_shared_weights, 1),
                           check_workspace(args.workspace.data, args.workspace.bytes,
                                           backward_workspace_bytes(plan, weights, layer.m), kWorkspaceQuery)};
  check_all_apart(written, {input, grad_output, ids, factors, shared, packed});

  const MoeBackwardCall call{.layer = {.input = args.input,
                                       .input_stride = input.stride(),
                                       .output = args.grad_input,
                                       .output_stride = written[0].stride(),
                                       .topk_ids = args.topk_ids,
                                       .ids_dtype = args.ids_dtype,
                                       .topk_weights = args.topk_weights,
                                       .shared_weights = args.shared_weights,
                                       .workspace = static_cast<std::byte*>(args.workspace.data),
                                       .stream = args.stream},
                             .grad_output = args.grad_output,
                             .grad_output_stride = grad_output.stride(),
                             .grad_topk_weights = args.grad_topk_weights,
                             .grad_shared_weights = args.grad_shared_weights};
  MoeBackwardCall own = completed(plan, weights, layer.m, call);
  if (const auto* const annex = static_cast<const MoePlan*>(plan.annex())) {
    const PackedWeights of_annex = weights.annex_weights();
    Pass(*annex, of_annex, layer.m).run(&Kernel::moe_backward, completed(*annex, of_annex, layer.m, call));
    own.layer.adds_to_output = true;
  }
  pass.run(&Kernel::moe_backward, own);
}

}  // namespace blockscale
