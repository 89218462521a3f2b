// The norm fused with quantizing, and its backward pass. blockscale/norm.h documents the arguments.
#pragma once

#include <cstdint>
#include <string_view>

#include "arch/device.h"
#include "kernels/calls.h"
#include "kernels/norm_call.h"

namespace blockscale {

// In both structs a stride of 0 means contiguous.
struct NormArgs {
  DType dtype = DType::kBf16;
  Recipe recipe = Recipe::kMxRceil;
  bool rowwise = true;  // Which of the call's matrices are wanted.
  bool columnwise = false;
  NormCall call;
  int64_t rows = 0;  // Of the call's plain output, if it has one.
  int64_t cols = 0;
};

struct NormBackwardArgs {
  DType dtype = DType::kBf16;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t workspace_bytes = 0;
  NormBackwardCall call;
};

void norm(const Device& device, const NormArgs& args, std::string_view forced_kernel = {});

int64_t norm_backward_workspace_bytes(const Device& device, const NormBackwardArgs& args,
                                      std::string_view forced_kernel = {});
void norm_backward(const Device& device, const NormBackwardArgs& args, std::string_view forced_kernel = {});

}  // namespace blockscale
