// Launches go straight to the driver, with a function handle that is kept. The runtime would look one up each time,
// which costs a layer's three launches a microsecond.
#include "kernels/cuda/common/launch.h"

#include <array>

#include "arch/driver_function.h"

namespace blockscale::cuda {
namespace {

struct KnownFunction {
  const void* kernel;
  unsigned long long context;
  CUfunction function;
  bool waits;  // Its wait_for_previous_kernel() is a real one, so it may start early.
};

// The driver, and not the table, has the last word on which code is loaded. It falls back on the PTX of target 80,
// which has no wait, for any chip that refuses the machine code.
bool is_compiled_to_wait(CUfunction function) {
  constexpr int kFirstWithWait = 90;
  static auto* const get_attribute = driver_function<decltype(cuFuncGetAttribute)>("cuFuncGetAttribute");
  int virtual_arch = 0;
  return get_attribute(&virtual_arch, CU_FUNC_ATTRIBUTE_PTX_VERSION, function) == CUDA_SUCCESS &&
         virtual_arch >= kFirstWithWait;
}

// Empty on a thread that has not used the GPU yet. Contexts are told apart by their ids, which are never reused.
KnownFunction function_in_current_context(const void* kernel) {
  static auto* const get_id = driver_function<decltype(cuCtxGetId)>("cuCtxGetId");
  unsigned long long context = 0;
  if (get_id(nullptr, &context) != CUDA_SUCCESS) return {};
  // Without a destructor, since other destructors may still launch.
  thread_local std::array<KnownFunction, 32> known;
  thread_local size_t misses = 0;
  for (const KnownFunction& one : known) {
    if (one.kernel == kernel && one.context == context) return one;
  }
  CUfunction function = nullptr;
  if (cudaGetFuncBySymbol(&function, kernel) != cudaSuccess) return {};
  return known[misses++ % known.size()] = {kernel, context, function, is_compiled_to_wait(function)};
}

CUresult launch_by_driver(const cudaLaunchConfig_t& config, CUfunction function, void** arguments) {
  static auto* const launch = driver_function<decltype(cuLaunchKernelEx)>("cuLaunchKernelEx");
  static_assert(sizeof(CUlaunchAttribute) == sizeof(cudaLaunchAttribute));
  const CUlaunchConfig same{.gridDimX = config.gridDim.x,
                            .gridDimY = 1,
                            .gridDimZ = 1,
                            .blockDimX = config.blockDim.x,
                            .blockDimY = 1,
                            .blockDimZ = 1,
                            .sharedMemBytes = static_cast<unsigned>(config.dynamicSmemBytes),
                            .hStream = config.stream,
                            .attrs = reinterpret_cast<CUlaunchAttribute*>(config.attrs),
                            .numAttrs = config.numAttrs};
  return launch(&same, function, arguments, nullptr);
}

}  // namespace

LaunchCode launch_untyped(const void* kernel, const Grid& grid, const Device& device, void* stream,
                          const void* params) {
  const KnownFunction known = function_in_current_context(kernel);
  cudaLaunchAttribute attributes[]{{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                   {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed =
      known.waits && device.features.contains(Feature::kDependentLaunch);
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster_ctas), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.ctas)),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.smem_bytes),
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = attributes,
                                  .numAttrs = grid.cluster_ctas != 0 ? 2U : 1U};
  void* arguments[]{const_cast<void*>(params)};
  if (known.function != nullptr) {
    // The driver's codes have the runtime's numbers. These two can mean a stream of another context.
    const CUresult code = launch_by_driver(config, known.function, arguments);
    if (code != CUDA_ERROR_INVALID_HANDLE && code != CUDA_ERROR_INVALID_CONTEXT) return code;
  }
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

}  // namespace blockscale::cuda
