// tcgen05, with each SM's tensor memory in global memory. The whole issuing warp shares an MMA, and does it at once.
#pragma once

#include "formats/format.h"
#include "models/tensor_memory.h"
#include "shared_bytes.cuh"

namespace blockscale::sm100 {
namespace {  // NOLINT(cert-dcl59-cpp,misc-anonymous-namespace-in-header): each file has its own tensor memory.

constexpr int kMostSms = 144;

__device__ uint32_t tensor_memories[kMostSms][models::kTensorLanes][models::kTensorColumns];
// It is 0 while the SM's tensor memory is free. Then it is the shared address at which a pair's other CTA names its SM.
__device__ uint32_t allocated[kMostSms];

__device__ __forceinline__ int own_lane() { return static_cast<int>(threadIdx.x % 32); }

struct Memory {
  uint32_t sm = 0;
  uint32_t rank = 0;  // It counts from the CTA that runs the model.

  __device__ Memory() { asm volatile("mov.u32 %0, %%smid;" : "=r"(sm)); }
  __device__ explicit Memory(int of_rank) : Memory() {
    rank = of_rank;
    if (rank > 0) cuda::load_shared<1>(&sm, *static_cast<volatile uint32_t*>(&allocated[sm]));
  }

  __device__ uint8_t shared(uint32_t address) const {
    extern __shared__ __align__(1024) std::byte stages[];
    address += cuda::shared_address(stages) & ~0x3FFFFU;
    if (rank == 0) return shadow::read_shared(address);
    uint32_t byte = 0;
    asm volatile("ld.shared::cluster.u8 %0, [%1];" : "=r"(byte) : "r"(cuda::in_cta(address, rank)) : "memory");
    return static_cast<uint8_t>(byte);
  }
  __device__ uint32_t& cell(int lane, int column) const {
    shadow::require(sm < kMostSms && lane < models::kTensorLanes && column < models::kTensorColumns);
    return tensor_memories[sm][lane][column];
  }
};

template <class Issue>
__device__ __forceinline__ void as_issuer(Issue issue) {
  issue();
}

// The whole of it, and as on the hardware only once it is free. It starts as poison.
template <int kGroup>
__device__ __forceinline__ void allocate_columns(uint32_t slot, uint32_t columns) {
  const Memory memory;
  shadow::require(columns == models::kTensorColumns);
  while (own_lane() == 0 && atomicCAS(&allocated[memory.sm], 0, slot + 4) != 0) continue;
  __threadfence();
  __syncwarp();
#pragma unroll 1
  for (int at = own_lane(); at < models::kTensorLanes * models::kTensorColumns; at += 32)
    memory.cell(at / models::kTensorColumns, at % models::kTensorColumns) = ~0U;
  asm volatile("st.shared.u32 [%0], 0;" ::"r"(slot) : "memory");
  if (blockIdx.x % kGroup != 0)
    asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(cuda::in_cta(slot + 4, 0)), "r"(memory.sm) : "memory");
}

template <int kGroup>
__device__ __forceinline__ void free_columns(uint32_t address, uint32_t columns) {
  shadow::require(address == 0 && columns == models::kTensorColumns);
  __threadfence();
  if (own_lane() == 0) atomicExch(&allocated[Memory().sm], 0);
}

// One SM's MMAs reach the memories of another.
__device__ __forceinline__ void fence_before_barrier() { __threadfence(); }
__device__ __forceinline__ void fence_after_barrier() { __threadfence(); }

template <int kGroup>
__device__ __forceinline__ void copy_scales(uint32_t to, uint64_t from) {
  shadow::require(models::SharedDescriptor{from}.is_valid());
#pragma unroll 1
  for (int lane = own_lane(); lane < kGroup * models::kTensorLanes; lane += 32) {
    Memory memory(lane / models::kTensorLanes);
    models::copy_to_lane(memory, to, {from}, lane % models::kTensorLanes);
  }
  __syncwarp();
}

// A thread takes whole rows.
__device__ __noinline__ void model_mma(models::TensorMma mma) {
  shadow::require(mma.fault() == nullptr);
  Memory memories[]{Memory(), Memory(mma.ctas - 1)};
#pragma unroll 1
  for (int quarter = 0; quarter < 4 * mma.ctas; ++quarter) {
    Memory& memory = memories[quarter / 4];
    const int lane = quarter % 4 * 32 + own_lane();
    const models::Line row = mma.line(memory, memory, false, lane, quarter % 4);
#pragma unroll 1
    for (int col = 0; col < mma.n(); ++col)
      mma.add(memory, lane, col, row, mma.line(memory, memories[mma.holder_of(col)], true, col, quarter % 4));
  }
  __syncwarp();
}

template <Format kA, Format kB, int kGroup>
__device__ __forceinline__ void scaled_mma(uint32_t acc, uint64_t a, uint64_t b, uint32_t instruction,
                                           uint32_t a_scales, uint32_t b_scales, bool adds) {
  using enum models::MmaKind;
  constexpr models::MmaKind kKind = kA == Format::kNvfp4 ? kMxf4Nvf4 : is_fp4(kA) && is_fp4(kB) ? kMxf4 : kMxf8f6f4;
  model_mma({kKind, acc, a, b, instruction, a_scales, b_scales, adds, kGroup});
}

template <int kGroup>
__device__ __forceinline__ void plain_mma(uint32_t acc, uint32_t a, uint64_t b, uint32_t instruction, bool adds) {
  model_mma({models::MmaKind::kF16, acc, a, b, instruction, 0, 0, adds, kGroup});
}

template <int kCtas, int kGroup>
__device__ __forceinline__ void arrive_when_done(uint32_t barrier) {
  __threadfence();
  __syncwarp();
  if (kCtas == 1) return cuda::barrier_arrive(barrier, own_lane() == 0);
  cuda::barrier_arrive_remotely(cuda::in_cta(barrier, own_lane() % kCtas), own_lane() < kCtas);
}

__device__ __forceinline__ uint32_t& own_cell(uint32_t address, models::Place place) {
  shadow::require(models::lane_of(address) / 32 == static_cast<int>(threadIdx.x / 32 % 4));
  return Memory().cell(models::lane_of(address) + place.row, models::column_of(address) + place.col);
}

[[maybe_unused]] __device__ __forceinline__ void load_accumulators(float (&d)[32], uint32_t from) {
#pragma unroll
  for (int index = 0; index < 32; ++index)
    d[index] = __uint_as_float(own_cell(from, models::place_in_32x32b(own_lane(), index)));
}

[[maybe_unused]] __device__ __forceinline__ void load_accumulators(float (&d)[2][4][4], uint32_t from) {
#pragma unroll
  for (int index = 0; index < 32; ++index) {
    d[index / 16][index / 4 % 4][index % 4] =
        __uint_as_float(own_cell(from + (index / 16 * 16 << 16), models::place_in_16x256b(own_lane(), index % 16)));
  }
}

[[maybe_unused]] __device__ __forceinline__ void store_fragments(uint32_t to, const cuda::Fragment (&a)[4]) {
#pragma unroll
  for (int index = 0; index < 16; ++index)
    own_cell(to, models::place_in_16x128b(own_lane(), index)) = a[index / 4][index % 4];
}

[[maybe_unused]] __device__ __forceinline__ void wait_for_fragments() {}

}  // namespace
}  // namespace blockscale::sm100
