// Programmatic dependent launch: a kernel starts while the one before it in the stream still runs.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "kernels/kernel.h"

namespace blockscale::cuda {

// Returns once the kernel before has finished and its writes are visible. Every chained kernel must call it.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct Grid {
  int64_t blocks;
  int threads;
  int64_t smem_bytes = 0;
  int cluster_blocks = 0;  // 0 for no clusters.
};

template <class Params>
LaunchCode launch_chained(void (*kernel)(Params), const Grid& grid, const Device& device, void* stream,
                          const std::type_identity_t<Params>& params) {
  cudaLaunchAttribute attributes[]{{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                   {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = device.features.contains(Feature::kDependentLaunch);
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.smem_bytes),
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = attributes,
                                  .numAttrs = grid.cluster_blocks != 0 ? 2U : 1U};
  return cudaLaunchKernelEx(&config, kernel, params);
}

// Also loads the kernel, which CUDA would otherwise do at its first launch.
template <class Params>
LaunchCode reserve_shared_memory(void (*kernel)(Params), int64_t smem_bytes) {
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(smem_bytes));
}

}  // namespace blockscale::cuda
