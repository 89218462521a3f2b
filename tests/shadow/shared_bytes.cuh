#pragma once

#include "kernels/cuda/common/ptx.cuh"

namespace blockscale::shadow {

__device__ __forceinline__ uint8_t read_shared(uint32_t address) {
  uint32_t byte = 0;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(byte) : "r"(address) : "memory");
  return static_cast<uint8_t>(byte);
}

__device__ __forceinline__ void require(bool holds) {
  if (!holds) __trap();
}

}  // namespace blockscale::shadow
