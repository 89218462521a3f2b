// Functions of the CUDA driver, looked up by name, since the library must load where there is no libcuda.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "arch/cuda.h"
#include "base/error.h"

namespace blockscale::cuda {

template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  const std::string doing = fmt::format("looking up {}", name);
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), doing);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr), doing);
#endif
  if (function == nullptr) fail(Status::kUnsupported, "the NVIDIA driver has no {}; update it", name);
  return reinterpret_cast<Function*>(function);
}

}  // namespace blockscale::cuda
