// The fused mixture-of-experts layer. blockscale.h documents the arguments.
#pragma once

#include "ops/plan.h"
#include "ops/route.h"

namespace blockscale {

// What selection sees of a layer, with m left at 0. Fails if the layer is out of range.
Problem problem_of(const MoeDesc& desc);

struct MoeArgs {
  int64_t tokens = 0;
  const void* input = nullptr;
  int64_t input_stride = 0;
  void* output = nullptr;
  int64_t output_stride = 0;
  const void* topk_ids = nullptr;
  DType ids_dtype = DType::kI32;
  const float* topk_weights = nullptr;
  Workspace workspace;
  void* stream = nullptr;
  const float* shared_weights = nullptr;
  const RouteArgs* route = nullptr;  // If it is given, its outputs take the place of topk_ids and topk_weights.
};

// How a batch is cut so that it fits a workspace.
struct Chunks {
  const Kernel* kernel = nullptr;
  int64_t tokens = 0;  // Each chunk but the last has this many.
};

class MoePlan : public Plan {
 public:
  MoePlan(const Device& device, const MoeDesc& desc, std::string_view forced_kernel = {});

  // The routed experts, then the shared one if there is one.
  PackedWeights pack(std::span<const Expert> experts, void* storage = nullptr) const;
  void run(const PackedWeights& weights, const MoeArgs& given) const;
  // Returns the cut that is estimated quickest. If no token fits, tokens go one at a time on the most frugal kernel.
  Chunks chunks_within(const PackedWeights& weights, int64_t tokens, int64_t bytes) const;
  // Fails if a call's routing cannot be of this layer.
  void check_routing(DType ids_dtype, bool has_shared_weights) const;
  // Returns `call` with the plan's own weights and activation.
  MoeCall with_weights(MoeCall call, const PackedWeights& weights) const;

 private:
  MoePlan(const Device& device, const Problem& problem, const ExpertActivation& activation,
          std::string_view forced_kernel, bool batch_invariant);

  bool has_shared_expert() const { return problem().shared_experts > 0 || annex() != nullptr; }
  // Returns `args` with the router's outputs as its routing.
  MoeArgs routed(const MoeArgs& args) const;
  // `call` has the whole batch's operands.
  void launch_chunks(const PackedWeights& weights, int64_t tokens, const Chunks& chunks, MoeCall call) const;
  // 0 if no token fits.
  int64_t most_tokens_within(const Kernel& kernel, int64_t tokens, int64_t bytes) const;

  KernelActivation activation_;
};

}  // namespace blockscale
