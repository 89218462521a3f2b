// The layer's last step: each token's weighted sum over its experts, in FP32 and in the order of its ids.
#pragma once

#include "kernels/kernel.h"

namespace blockscale::cuda {

// The kernel before must let this one start only once `pair_slots` is written: that is read before waiting.
struct CombineParams {
  const std::byte* slot_outputs;  // [slots, hidden]; undefined afterwards.
  const int32_t* pair_slots;
  const float* pair_weights;  // For these two, null means 1.
  const float* shared_weights;
  std::byte* output;
  int64_t output_stride_bytes;
  int32_t tokens;
  int32_t top_k;
  int32_t shared_experts;
  int32_t hidden;
  bool adds_to_output;
  bool discards;  // Set by the launch.
};

LaunchCode prepare_combine();
LaunchCode launch_combine(CombineParams params, DType dtype, const Device& device, void* stream);

}  // namespace blockscale::cuda
