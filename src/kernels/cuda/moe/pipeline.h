// GEMM and the MoE layer around a back end's products: the workspace, the planning before and the sum after.
#pragma once

#include "kernels/cuda/moe/work.h"
#include "kernels/kernel.h"

namespace blockscale::cuda {

struct GemmBackend {
  const Packing* packing;
  int32_t max_tile_slots;
  // Launches the work's products as chained kernels, which let the next one start only after their own wait.
  LaunchCode (*launch)(const GemmChain&, const Problem&, const Device&, void* stream);
  LaunchCode (*prepare)();
  bool takes_codes = false;  // Else block-scaled activations reach it as the 16-bit values that they stand for.
};

// What any multiplier of 16-bit values can take, if it launches one product at a time.
inline constexpr EnumSet<InputQuant> kAsGivenOrRounded{InputQuant::kAsGiven, InputQuant::kNvfp4, InputQuant::kMxfp4,
                                                       InputQuant::kMxfp8, InputQuant::kFp8};

struct TaskModel {
  int rows;
  int slots;
  int least_slots;       // That a task pays for, however few it has.
  double slot_cost = 1;  // Relative to 16-bit mma.sync.
  double weight_cost = 1;
};

// Orders kernels that have not been timed on the device. The unit is one slot's MMAs on 64 rows.
double relative_cost(const TaskModel& task, const Problem& problem, const Device& device);

// Strides are in elements.
GemmParams product_of(const Packing& packing, const GroupShape& shape, const std::byte* weights, const void* input,
                      int64_t input_stride, void* output, int64_t output_stride);

int64_t workspace_bytes(const GemmBackend& backend, const Problem& problem);
LaunchCode prepare(const GemmBackend& backend, const Problem& problem);
LaunchCode run_gemm(const GemmBackend& backend, const Problem& problem, const Device& device, const GemmCall& call);
LaunchCode run_moe(const GemmBackend& backend, const Problem& problem, const Device& device, const MoeCall& call);

// The registry entry of a multiplier.
template <const GemmBackend& kBackend>
constexpr Kernel describe(std::string_view name, Needs needs, double (*estimate_us)(const Problem&, const Device&),
                          std::string_view sum_order = {}) {
  needs.alignment_bytes = 16;
  needs.functions = kSigmoidGates;
  return {.name = name,
          .needs = needs,
          .packing = kBackend.packing,
          .sum_order = sum_order,
          .workspace_bytes = [](const Problem& problem, const Device&) { return workspace_bytes(kBackend, problem); },
          .estimate_us = estimate_us,
          .prepare = [](const Problem& problem) { return prepare(kBackend, problem); },
          .gemm = [](const Problem& problem, const Device& device,
                     const GemmCall& call) { return run_gemm(kBackend, problem, device, call); },
          .moe = [](const Problem& problem, const Device& device,
                    const MoeCall& call) { return run_moe(kBackend, problem, device, call); }};
}

}  // namespace blockscale::cuda
