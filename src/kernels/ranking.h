// The order of preference among kernels that can run. Plans, `explain` and the profiler all ask here.
#pragma once

#include <compare>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/kernel.h"

namespace blockscale {

// The lesser estimate is preferred.
struct Estimate {
  Tier tier = Tier::kTuned;  // The kernel's tier on this device.
  std::optional<double> us;  // Empty for a kernel that has no cost model.

  auto operator<=>(const Estimate&) const = default;
};

Estimate estimate_of(const Kernel& kernel, const Problem& problem, const Device& device);

// The kernel with the least estimate, or the first of those. `kernels` is not empty.
const Kernel& fastest(std::span<const Kernel* const> kernels, const Problem& problem, const Device& device);

// The kernels among which a plan may switch from call to call. They read one packing, and in a batch-invariant plan
// they add in one order.
struct KernelSet {
  const Packing* packing = nullptr;
  std::string_view sum_order;
  std::vector<const Kernel*> kernels;
};

// Sorts kernels into their sets, the best set first. The result does not depend on problem.m.
std::vector<KernelSet> ranked_kernel_sets(std::span<const Kernel* const> kernels, const Problem& problem,
                                          const Device& device, bool batch_invariant);

// The kernel that runs a problem: the fastest of the best set. `kernels` is not empty.
const Kernel& preferred(std::span<const Kernel* const> kernels, const Problem& problem, const Device& device);

// Whether the environment asks for it. Kernels whose bits depend on the batch then cannot run.
bool all_plans_are_batch_invariant();

}  // namespace blockscale
