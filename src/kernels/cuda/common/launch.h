// The host's part of a launch. launch.cuh has the typed form.
#pragma once

#include "kernels/kernel.h"

namespace blockscale::cuda {

struct Grid {
  int64_t ctas;
  int threads;
  int64_t smem_bytes = 0;
  int cluster_ctas = 0;  // 0 for no clusters.
};

// `kernel` has one parameter. It may start before the kernel before it ends, where the device allows that.
LaunchCode launch_untyped(const void* kernel, const Grid& grid, const Device& device, void* stream, const void* params);

}  // namespace blockscale::cuda
