// What a backward pass through packed weights is asked to do. blockscale/backward.h documents the fields.
#pragma once

#include "kernels/kernel.h"

namespace blockscale {

struct GemmBackwardCall {
  const void* grad_output = nullptr;
  int64_t grad_output_stride = 0;
  void* grad_input = nullptr;
  int64_t grad_input_stride = 0;
  const int32_t* group_sizes = nullptr;  // Null if dense.
  const std::byte* weights = nullptr;
  std::byte* workspace = nullptr;
  void* stream = nullptr;
};

struct MoeBackwardCall {
  MoeCall layer;  // The forward call again, but that its output is the input's gradient.
  const cuda::GemmBackend* products = nullptr;
  const void* grad_output = nullptr;
  int64_t grad_output_stride = 0;
  float* grad_topk_weights = nullptr;  // Either may be null.
  float* grad_shared_weights = nullptr;
};

}  // namespace blockscale
