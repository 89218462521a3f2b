// The steps of a layer's backward pass that lie between its products.
#pragma once

#include "kernels/backward_call.h"

namespace blockscale::cuda {

// Something that each group of packed weights has.
struct OfEachGroup {
  const std::byte* first;  // Null if they have none.
  int64_t stride_bytes;

  template <class T>
  constexpr const T* of(int32_t group) const {
    return reinterpret_cast<const T*>(first + group * stride_bytes);
  }
};

struct SlotsParams {
  int32_t tokens;
  int32_t top_k;
  int32_t experts;
  int32_t shared_experts;
  int32_t hidden;
  int32_t intermediate;
  DType dtype;
  MoeBackwardCall call;
  const int32_t* pair_slots;
  std::byte* rows;                // [slots, hidden]
  std::byte* products;            // [slots, intermediate], or with a gate twice as wide: each gate before its up.
  const std::byte* hidden_grads;  // [slots, intermediate], without the routing weights.
  OfEachGroup down_biases;
  OfEachGroup global_scales;  // Of gate and up, as TermOffsets has them.
};

// Copies each token's gradient to the `rows` of its slots.
LaunchCode launch_spread(const SlotsParams& params, const Device& device);
// Replaces `products` by their gradients, and writes those of the routing weights.
LaunchCode launch_activation_backward(const SlotsParams& params, const Device& device);

}  // namespace blockscale::cuda
