// No attribute of a device tells its largest cluster. CUDA answers only for a kernel, so here is one that never runs.
#include <cuda_runtime.h>

#include "arch/cluster_limit.h"
#include "arch/cuda.h"

namespace blockscale::cuda {
namespace {

__global__ void cluster_probe() {}

}  // namespace

int most_cluster_ctas(int ordinal, const Arch& arch) {
  const DeviceScope scope(ordinal);
  const cudaLaunchConfig_t config{.gridDim = dim3(2 * kPortableClusterCtas),
                                  .blockDim = dim3(32),
                                  .dynamicSmemBytes = static_cast<size_t>(arch.smem_per_block)};
  int ctas = 0;
  const bool answers =
      cudaFuncSetAttribute(cluster_probe, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           static_cast<int>(arch.smem_per_block)) == cudaSuccess &&
      cudaFuncSetAttribute(cluster_probe, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) == cudaSuccess &&
      cudaOccupancyMaxPotentialClusterSize(&ctas, cluster_probe, &config) == cudaSuccess;
  if (answers) return ctas;
  cudaGetLastError();
  return 1;  // The GPU is still of use to the kernels that need no cluster.
}

}  // namespace blockscale::cuda
