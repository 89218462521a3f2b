// The copies and the store that only Blackwell has. copies.cuh has the others.
#pragma once

#include <array>

#include "kernels/blackwell/copies.cuh"

namespace blockscale::blackwell {

template <int kCtas = 1>
__device__ __forceinline__ void copy_four_rows(uint32_t to, const TensorMap& map, int col, int4 rows,
                                               uint32_t barrier) {
  if constexpr (kCtas == 1) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cta.global.tile::gather4.mbarrier::complete_tx::bytes [%0], [%1, "
        "{%2,%3,%4,%5,%6}], [%7];" ::"r"(to),
        "l"(&map), "r"(col), "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "r"(barrier)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.tile::gather4.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2,%3,%4,%5,%6}], [%7], %8;" ::"r"(to),
        "l"(&map), "r"(col), "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "r"(barrier), "h"(kEveryBlock<kCtas>)
        : "memory");
  }
}

// The instruction is the usual one: the map's type spreads the codes. The barrier counts their bytes before that.
template <int kCtas = 1>
__device__ __forceinline__ void copy_spread_box(uint32_t to, const TensorMap& map, int col, int row, int batch,
                                                uint32_t barrier) {
  copy_box<kCtas>(to, map, col, row, batch, barrier);
}

// `to` is aligned to 32 bytes.
__device__ __forceinline__ void store_sector(void* to, const std::array<uint32_t, 8>& words) {
  asm volatile("st.global.v8.b32 [%0], {%1,%2,%3,%4,%5,%6,%7,%8};" ::"l"(to), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3]), "r"(words[4]), "r"(words[5]), "r"(words[6]), "r"(words[7]));
}

}  // namespace blockscale::blackwell
