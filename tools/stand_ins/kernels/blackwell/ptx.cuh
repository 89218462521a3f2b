// gather4 is a box of four adjacent rows, and FP4 is not spread. tensor_maps.cpp makes the maps for that.
#pragma once

#include <array>

#include "kernels/blackwell/copies.cuh"
#include "stand_ins/arithmetic.cuh"

namespace blockscale::blackwell {

template <int kCtas = 1>
__device__ __forceinline__ void copy_four_rows(uint32_t to, const TensorMap& map, int col, int4 rows,
                                               uint32_t barrier) {
#define BLOCKSCALE_COPY "cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
  if constexpr (kCtas == 1) {
    asm volatile(BLOCKSCALE_COPY " [%0], [%1, {%2,%3}], [%4];" ::"r"(to), "l"(&map), "r"(col), "r"(rows.x), "r"(barrier)
                 : "memory");
  } else {
    asm volatile(BLOCKSCALE_COPY ".multicast::cluster [%0], [%1, {%2,%3}], [%4], %5;" ::"r"(to), "l"(&map), "r"(col),
                 "r"(rows.x), "r"(barrier), "h"(kEveryBlock<kCtas>)
                 : "memory");
  }
#undef BLOCKSCALE_COPY
}

template <int kCtas = 1>
__device__ __forceinline__ void copy_spread_box(uint32_t to, const TensorMap& map, int col, int row, int batch,
                                                uint32_t barrier) {
  copy_box<kCtas>(to, map, col / 2, row, batch, barrier);
}

// One request for the sector, as there.
__device__ __forceinline__ void store_sector(void* to, const std::array<uint32_t, 8>& words) {
  *static_cast<uint4*>(to) = {words[0] ^ words[4], words[1] ^ words[5], words[2] ^ words[6], words[3] ^ words[7]};
}

}  // namespace blockscale::blackwell
