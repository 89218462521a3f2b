// Dense and grouped GEMM on packed weights. blockscale.h documents the arguments.
#pragma once

#include <optional>

#include "ops/plan.h"
#include "ops/scaled_output.h"

namespace blockscale {

struct GemmDesc {
  Format format = Format::kNvfp4;
  DType dtype = DType::kBf16;
  int64_t n = 0;
  int64_t k = 0;
  int64_t groups = 0;  // 0 for a dense GEMM.
  bool has_bias = false;
  InputQuant input_quant = InputQuant::kAsGiven;
  bool batch_invariant = false;
  float input_scale = 1;  // Only kNvfp4Static reads it.
};

// What selection sees of it, with m left at 0. Fails if it is out of range.
Problem problem_of(const GemmDesc& desc);

struct GemmArgs {
  int64_t m = 0;
  const void* input = nullptr;
  int64_t input_stride = 0;
  void* output = nullptr;
  int64_t output_stride = 0;
  const int32_t* group_sizes = nullptr;
  Workspace workspace;
  void* stream = nullptr;
  LinearCombination linear;  // A type of 0 means the plan's.
  std::optional<ScaledOutput> scaled_output;
};

class GemmPlan : public Plan {
 public:
  GemmPlan(const Device& device, const GemmDesc& desc, std::string_view forced_kernel = {});

  PackedWeights pack(std::span<const Linear> linears, void* storage = nullptr) const;
  void run(const PackedWeights& weights, const GemmArgs& args) const;

 private:
  bool checks_group_sizes_;
};

}  // namespace blockscale
