// The backward passes through packed weights. blockscale/backward.h documents the arguments.
#pragma once

#include "ops/gemm.h"
#include "ops/moe.h"

namespace blockscale {

struct GemmBackwardArgs {
  int64_t m = 0;
  const void* grad_output = nullptr;
  int64_t grad_output_stride = 0;
  void* grad_input = nullptr;
  int64_t grad_input_stride = 0;
  const int32_t* group_sizes = nullptr;
  Workspace workspace;
  void* stream = nullptr;
};

struct MoeBackwardArgs {
  int64_t tokens = 0;
  const void* input = nullptr;
  int64_t input_stride = 0;
  const void* topk_ids = nullptr;
  DType ids_dtype = DType::kI32;
  const float* topk_weights = nullptr;
  const float* shared_weights = nullptr;
  const void* grad_output = nullptr;
  int64_t grad_output_stride = 0;
  void* grad_input = nullptr;
  int64_t grad_input_stride = 0;
  float* grad_topk_weights = nullptr;
  float* grad_shared_weights = nullptr;
  Workspace workspace;
  void* stream = nullptr;
};

int64_t backward_workspace_bytes(const Plan& plan, const PackedWeights& weights, int64_t m);

// A forced kernel is for the plan's own weights, and not for an annex's.
void backward(const GemmPlan& plan, const PackedWeights& weights, const GemmBackwardArgs& args,
              std::string_view forced_kernel = {});
void backward(const MoePlan& plan, const PackedWeights& weights, const MoeBackwardArgs& args,
              std::string_view forced_kernel = {});

}  // namespace blockscale
