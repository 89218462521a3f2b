// Copies into a stage. With kCtas above 1, one lands in every CTA of the cluster and counts on each one's barrier.
//
// The others name shared::cta, since on sm_120 a copy to shared::cluster becomes a call into the driver.
#pragma once

#include <bit>

#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/common/tensor_maps.h"

namespace blockscale::blackwell {

using tma::TensorMap;

#define BLOCKSCALE_COUNTED ".mbarrier::complete_tx::bytes"

template <int kCtas>
constexpr uint16_t kEveryBlock = (1U << kCtas) - 1;

__device__ __forceinline__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The same map, for a whole warp. The shuffle keeps its address in a register, where ptxas would otherwise work it out
// again for every copy.
__device__ __forceinline__ const TensorMap& pinned(const TensorMap& map) {
  return *std::bit_cast<const TensorMap*>(__shfl_sync(~0U, std::bit_cast<uint64_t>(&map), 0));
}

template <int kCtas = 1>
__device__ __forceinline__ void copy_bytes(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  if constexpr (kCtas == 1) {
    asm volatile("cp.async.bulk.shared::cta.global" BLOCKSCALE_COUNTED " [%0], [%1], %2, [%3];" ::"r"(to), "l"(from),
                 "r"(bytes), "r"(barrier)
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.shared::cluster.global" BLOCKSCALE_COUNTED
                 ".multicast::cluster [%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier), "h"(kEveryBlock<kCtas>)
                 : "memory");
  }
}

template <int kCtas = 1>
__device__ __forceinline__ void copy_box(uint32_t to, const TensorMap& map, int col, int row, int batch,
                                         uint32_t barrier) {
  if constexpr (kCtas == 1) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cta.global.tile" BLOCKSCALE_COUNTED
                 " [%0], [%1, {%2,%3,%4}], [%5];" ::"r"(to),
                 "l"(&map), "r"(col), "r"(row), "r"(batch), "r"(barrier)
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.tile" BLOCKSCALE_COUNTED
                 ".multicast::cluster [%0], [%1, {%2,%3,%4}], [%5], %6;" ::"r"(to),
                 "l"(&map), "r"(col), "r"(row), "r"(batch), "r"(barrier), "h"(kEveryBlock<kCtas>)
                 : "memory");
  }
}

#undef BLOCKSCALE_COUNTED

// Predicated in PTX, so that the warp does not diverge.
__device__ __forceinline__ void copy_4_bytes_if(bool copies, uint32_t to, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(to),
               "l"(from), "r"(static_cast<int>(copies))
               : "memory");
}

}  // namespace blockscale::blackwell
