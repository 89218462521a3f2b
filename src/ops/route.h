// From a router's logits to each token's experts and weights. blockscale.h documents the arguments.
#pragma once

#include <cstdint>
#include <string_view>

#include "arch/device.h"
#include "kernels/calls.h"

namespace blockscale {

// Every pointer is to the device's memory.
struct RouteArgs {
  Router router;  // Taken as it is: the C API's zeros have been replaced by their defaults.
  int64_t tokens = 0;
  int64_t experts = 0;
  int64_t top_k = 0;
  const void* logits = nullptr;
  DType logits_dtype = DType::kF32;
  int64_t logits_stride = 0;  // 0 means contiguous.
  const float* choice_bias = nullptr;
  int32_t* topk_ids = nullptr;
  float* topk_weights = nullptr;
  void* stream = nullptr;
};

// Fails if `kind` names no preset.
Router preset_router(RouterKind kind);

// Checks all that `route` would. It is empty if there are no tokens.
RouteCall checked_routing(const RouteArgs& args);

void route(const Device& device, const RouteArgs& args, std::string_view forced_kernel = {});

}  // namespace blockscale
