// Programmatic dependent launch: a kernel starts while the one before it in the stream still runs.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "kernels/cuda/common/launch.h"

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

template <class Params>
LaunchCode launch_chained(void (*kernel)(Params), const Grid& grid, const Device& device, void* stream,
                          const std::type_identity_t<Params>& params) {
  return launch_untyped(reinterpret_cast<const void*>(kernel), grid, device, stream, static_cast<const void*>(&params));
}

// Also loads the kernel, which CUDA would otherwise do at its first launch.
template <class Params>
LaunchCode reserve_shared_memory(void (*kernel)(Params), int64_t smem_bytes) {
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(smem_bytes));
}

}  // namespace blockscale::cuda
