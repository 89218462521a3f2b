// Products of two block-scaled matrices. blockscale/matmul.h documents the arguments.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "arch/device.h"
#include "kernels/calls.h"
#include "kernels/matmul_call.h"
#include "ops/scaled_output.h"

namespace blockscale {

// A stride of 0 means contiguous.
struct MatmulArgs {
  DType dtype = DType::kBf16;  // Of the outputs.
  std::span<const MatmulOperands> products;
  void* workspace = nullptr;
  int64_t workspace_bytes = 0;
  void* stream = nullptr;
  std::span<const ScaledOutput> scaled_outputs;  // In the order of their products, whose outputs may be null.
  bool may_fold = false;
};

// All the products run on the kernel chosen for the first.
int64_t matmul_workspace_bytes(const Device& device, const MatmulArgs& args, std::string_view forced_kernel = {});
void matmul(const Device& device, const MatmulArgs& args, std::string_view forced_kernel = {});

}  // namespace blockscale
