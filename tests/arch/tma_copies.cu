#include <cuda_runtime.h>

#include "arch/tma_copies.h"

namespace blockscale::test {
namespace {

constexpr int kThreads = 128;
constexpr int kAlignmentSlack = 3 * 1024;
constexpr int64_t kPatienceCycles = 100'000'000;  // A lost byte is reported, and neither hangs nor traps.

// The operands of all three forms: 0 the stage, 1 the map, 2 the barrier, 3 the mask, then the coordinates.
#define BLOCKSCALE_COPY(TEXT)                                                                                      \
  asm volatile(TEXT ::"r"(smem), "l"(map), "r"(barrier), "h"(mask), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]) \
               : "memory")
#define BLOCKSCALE_LOAD(RANK) "cp.async.bulk.tensor." RANK ".shared::cluster.global.tile.mbarrier::complete_tx::bytes"
#define BLOCKSCALE_COPY_OF_RANK(RANK, AT)                                                                    \
  if (launch.stores) {                                                                                       \
    BLOCKSCALE_COPY("cp.async.bulk.tensor." RANK ".global.shared::cta.tile.bulk_group [%1, " AT "], [%0];"); \
  } else if (launch.multicast) {                                                                             \
    BLOCKSCALE_COPY(BLOCKSCALE_LOAD(RANK) ".multicast::cluster [%0], [%1, " AT "], [%2], %3;");              \
  } else {                                                                                                   \
    BLOCKSCALE_COPY(BLOCKSCALE_LOAD(RANK) " [%0], [%1, " AT "], [%2];");                                     \
  }

__device__ void issue(const CopyLaunch& launch, const void* map, uint32_t smem, uint32_t barrier, uint16_t mask,
                      const int32_t* at) {
  if (launch.map_rank == 2) {
    BLOCKSCALE_COPY_OF_RANK("2d", "{%4, %5}")
  } else if (launch.map_rank == 3) {
    BLOCKSCALE_COPY_OF_RANK("3d", "{%4, %5, %6}")
  } else {
    BLOCKSCALE_COPY_OF_RANK("4d", "{%4, %5, %6, %7}")
  }
}

__device__ bool completes_in_time(uint32_t barrier) {
  const int64_t start = clock64();
  uint32_t done = 0;
  while (done == 0 && clock64() - start < kPatienceCycles) {
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(barrier)
                 : "memory");
  }
  return done != 0;
}

__device__ void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

__global__ void __launch_bounds__(kThreads)
    copy_stages(const __grid_constant__ tma::TensorMap map, const __grid_constant__ CopyLaunch launch) {
  extern __shared__ uint8_t dynamic[];
  __shared__ uint64_t barrier_word;
  const auto barrier = static_cast<uint32_t>(__cvta_generic_to_shared(&barrier_word));
  const auto base = static_cast<uint32_t>(__cvta_generic_to_shared(dynamic));
  const uint32_t period = 2 * launch.smem_alignment;
  const uint32_t stage = (base + period - 1) / period * period + launch.smem_alignment;
  uint8_t* const stage_bytes = dynamic + (stage - base);

  const int64_t block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  uint8_t* const image = launch.stages + block * launch.stage_bytes;
  for (int index = threadIdx.x; index < launch.stage_bytes; index += kThreads) stage_bytes[index] = image[index];
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(barrier)
                 : "memory");
  }
  asm volatile("fence.proxy.async;" ::: "memory");
  sync_cluster();

  if (threadIdx.x == 0) {
    const BlockOrders orders = launch.orders[block];
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(orders.expected_bytes)
                 : "memory");
    for (int index = 0; index < launch.copies_per_block; ++index) {
      const IssuedCopy copy = launch.copies[block * launch.copies_per_block + index];
      issue(launch, &map, stage + copy.smem_offset, barrier, orders.multicast_mask, copy.coordinates);
    }
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
  }
  __syncthreads();
  const bool completed = __syncthreads_and(completes_in_time(barrier)) != 0;
  for (int index = threadIdx.x; index < launch.stage_bytes; index += kThreads) image[index] = stage_bytes[index];
  uint32_t rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  if (threadIdx.x == 0) launch.reports[block] = {rank, completed};
  sync_cluster();  // No block leaves while another may still wait for its copies.
}

}  // namespace

int run_copies(const tma::TensorMap& map, const CopyLaunch& launch) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {launch.cluster_m, launch.cluster_n, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = {launch.cluster_m, launch.cluster_n, launch.clusters};
  config.blockDim = kThreads;
  config.dynamicSmemBytes = launch.stage_bytes + kAlignmentSlack;
  config.attrs = &cluster;
  config.numAttrs = 1;
  const cudaError_t code = cudaLaunchKernelEx(&config, copy_stages, map, launch);
  return code != cudaSuccess ? code : cudaDeviceSynchronize();
}

}  // namespace blockscale::test
