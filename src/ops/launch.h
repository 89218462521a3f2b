// Runs a kernel on its device, and turns its CUDA code into an error that names both.
#pragma once

#include <string_view>

#include "arch/cuda.h"
#include "base/error.h"
#include "kernels/registry.h"

namespace blockscale {

inline void prepare(const Kernel& kernel, const Problem& problem, const Device& device) {
  if (kernel.prepare == nullptr) return;
  const cuda::DeviceScope scope(device.ordinal);
  if (const LaunchCode code = kernel.prepare(problem)) {
    cuda::check(code, fmt::format("loading {} on {}", kernel.name, device.name));
  }
}

// `launcher` names the operation, as in &Kernel::moe.
template <class Call>
void launch(const Kernel& kernel, Launcher<Call> Kernel::* launcher, const Problem& problem, const Device& device,
            const Call& call) {
  const cuda::DeviceScope scope(device.ordinal);
  if (const LaunchCode code = (kernel.*launcher)(problem, device, call)) {
    cuda::check(code, fmt::format("launching {} on {}", kernel.name, device.name));
  }
}

// For the operations that have no plan.
template <class Call>
void select_and_launch(Launcher<Call> Kernel::* launcher, const Problem& problem, const Device& device,
                       const Call& call, std::string_view forced_kernel = {}) {
  const Kernel& kernel = fastest(supported_kernels(problem, device, forced_kernel), problem, device);
  prepare(kernel, problem, device);
  launch(kernel, launcher, problem, device, call);
}

}  // namespace blockscale
