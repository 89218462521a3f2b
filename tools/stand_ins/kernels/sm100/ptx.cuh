// tcgen05, as instructions that take about as long and compute nothing.
#pragma once

#include "formats/format.h"
#include "stand_ins/tensor_core.cuh"

namespace blockscale::sm100 {

using stand_ins::TensorCore;

template <class Issue>
__device__ __forceinline__ void as_issuer(Issue issue) {
  if (!cuda::elect_one()) return;
  issue();
  TensorCore::stop();
}

template <int kGroup>
__device__ __forceinline__ void allocate_columns(uint32_t slot, uint32_t /*columns*/) {
  cuda::store_shared(slot, 0);
}

template <int kGroup>
__device__ __forceinline__ void free_columns(uint32_t /*address*/, uint32_t /*columns*/) {}

__device__ __forceinline__ void fence_before_barrier() {}
__device__ __forceinline__ void fence_after_barrier() {}

template <int kGroup>
__device__ __forceinline__ void copy_scales(uint32_t /*to*/, uint64_t /*from*/) {}

// On a B200 an MMA takes a cycle for two lines of B, or as long as shared memory needs for its operands.
template <int kGroup>
__device__ __forceinline__ void owe_mma(uint32_t instruction, uint32_t shared_lines_of_a) {
  const uint32_t lines = (instruction >> 17) % 64 * 8;
  TensorCore::owe(max(lines / 2, (shared_lines_of_a + lines / kGroup) * 32 / 128));
}

template <Format kA, Format kB, int kGroup>
__device__ __forceinline__ void scaled_mma(uint32_t /*acc*/, uint64_t /*a*/, uint64_t /*b*/, uint32_t instruction,
                                           uint32_t /*a_scales*/, uint32_t /*b_scales*/, bool /*adds*/) {
  owe_mma<kGroup>(instruction, 128);
}

template <int kGroup>
__device__ __forceinline__ void plain_mma(uint32_t /*acc*/, uint32_t /*a*/, uint64_t /*b*/, uint32_t instruction,
                                          bool /*adds*/) {
  owe_mma<kGroup>(instruction, 0);
}

template <int kCtas, int kGroup>
__device__ __forceinline__ void arrive_when_done(uint32_t barrier) {
  TensorCore::commit(barrier, kCtas > 1);
}

__device__ __forceinline__ void load_cells(float* d) {
  asm volatile("ld.volatile.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
               : "r"(TensorCore::cells() + 16 + threadIdx.x % 8 * 16));
}

__device__ __forceinline__ void load_accumulators(float (&d)[2][4][4], uint32_t /*from*/) {
#pragma unroll
  for (int i = 0; i < 8; ++i) load_cells(d[i / 4][i % 4]);
}

__device__ __forceinline__ void load_accumulators(float (&d)[32], uint32_t /*from*/) {
#pragma unroll
  for (int i = 0; i < 32; i += 4) load_cells(&d[i]);
}

// Tensor memory takes none of shared memory's bandwidth, so Hopper's idle tensor cores take the fragments.
__device__ __forceinline__ void store_fragments(uint32_t /*to*/, const cuda::Fragment (&a)[4]) {
  uint32_t sums[2]{};
#pragma unroll
  for (const cuda::Fragment& words : a) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%2,%3}, {%0,%1};"
                 : "+r"(sums[0]), "+r"(sums[1])
                 : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  }
  asm volatile("st.volatile.shared.u32 [%0], %1;" ::"r"(TensorCore::cells()), "r"(sums[0]));
}

__device__ __forceinline__ void wait_for_fragments() {}

}  // namespace blockscale::sm100
