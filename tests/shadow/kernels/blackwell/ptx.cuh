// gather4 and padded FP4, as plain loads and stores by the thread that issues them. The barriers are the real ones.
#pragma once

#include "kernels/blackwell/copies.cuh"
#include "models/tensor_map.h"
#include "shared_bytes.cuh"

namespace blockscale::blackwell {

template <int kCtas, class RowOf>
__device__ void model_copy(uint32_t to, const TensorMap& map, int col, uint32_t rows, RowOf row_of, int batch,
                           uint32_t barrier) {
  const auto fields = *reinterpret_cast<const models::MapFields*>(&map);
  shadow::require(to % 128 == 0 && col % (fields.padded ? 128 : 16) == 0);
#pragma unroll 1
  for (int rank = 0; rank < kCtas; ++rank) {
    const auto there = [&](uint32_t address) { return kCtas > 1 ? cuda::in_cta(address, rank) : address; };
#pragma unroll 1
    for (uint32_t row = 0; row < rows; ++row) {
      fields.load_row(
          there(to) + row * fields.box[0], col, row_of(row), batch, [](const uint8_t* from) { return __ldcg(from); },
          [](uint32_t address, uint32_t byte) {
            asm volatile("st.shared::cluster.u8 [%0], %1;" ::"r"(address), "r"(byte) : "memory");
          });
    }
    asm volatile("fence.acq_rel.cluster; mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;" ::"r"(
                     there(barrier)),
                 "r"(rows * fields.signalled_row_bytes())
                 : "memory");
  }
}

template <int kCtas = 1>
__device__ void copy_four_rows(uint32_t to, const TensorMap& map, int col, int4 rows, uint32_t barrier) {
  const auto& fields = reinterpret_cast<const models::MapFields&>(map);
  shadow::require(fields.rank == 2 && fields.box[1] == 1);
  model_copy<kCtas>(
      to, map, col, 4, [&](uint32_t i) { return i < 2    ? i == 0 ? rows.x : rows.y
                                                : i == 2 ? rows.z
                                                         : rows.w; }, 0,
      barrier);
}

template <int kCtas = 1>
__device__ void copy_spread_box(uint32_t to, const TensorMap& map, int col, int row, int batch, uint32_t barrier) {
  const auto& fields = reinterpret_cast<const models::MapFields&>(map);
  shadow::require(fields.rank == 3 && fields.padded);
  model_copy<kCtas>(to, map, col, fields.box[1], [&](uint32_t i) { return int64_t{row} + i; }, batch, barrier);
}

__device__ __forceinline__ void store_sector(void* to, const std::array<uint32_t, 8>& words) {
  shadow::require(reinterpret_cast<uintptr_t>(to) % 32 == 0);
  static_cast<uint4*>(to)[0] = {words[0], words[1], words[2], words[3]};
  static_cast<uint4*>(to)[1] = {words[4], words[5], words[6], words[7]};
}

}  // namespace blockscale::blackwell
