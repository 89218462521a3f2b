// The host's part of a launch of the portable products: how work is cut for a tiling, and how long that should take.
#pragma once

#include "kernels/cuda/moe/pipeline.h"
#include "kernels/cuda/weights/band_layout.h"

namespace blockscale::sm80 {

struct Tiling {
  int slots;
  int bands;
  int warp_halves;  // A warp takes this many halves of a band.
  int k_parts;      // A stage holds a chunk for each.
  int stages;
  int ctas_per_sm;    // The registers allow this many.
  bool int8 = false;  // What the kernel calls a chunk then has twice the k: two of the layout's.

  constexpr int rows() const { return bands * cuda::bands::kBandRows; }
  // The next kernel's CTAs then crowd onto the SMs that have room first, which costs long tasks more than it saves.
  constexpr bool lets_next_start_early() const { return slots <= 16; }
  constexpr int threads() const { return 64 / warp_halves * bands * k_parts; }
  constexpr int slot_bytes() const { return k_parts * slots * 2 * cuda::bands::kChunkK; }
  constexpr int weight_bytes(Format format) const { return (int8 ? 2 : 1) * cuda::bands::chunk_bytes(format); }
  constexpr int stage_bytes(Format format) const {
    const int scale_bytes = int8 ? k_parts * slots * int{sizeof(float)} : 0;
    return round_up(slot_bytes() + bands * k_parts * weight_bytes(format) + scale_bytes, 128);
  }
  constexpr int smem_bytes(Format format) const { return stages * stage_bytes(format); }

  // A row of the input is this many 16-bit units long.
  constexpr int32_t row_halves(int64_t k) const {
    return static_cast<int32_t>(int8 ? round_up(k, kGpuInt8Block) / 2 : k);
  }
  // Every part of K but the last has this many chunks, which are whole stages.
  constexpr int32_t part_chunks(int64_t k, int parts) const {
    return round_up(ceil_div(ceil_div(row_halves(k), cuda::bands::kChunkK), parts), k_parts);
  }
};

// A task is one band, and each of its warps takes a quarter of K, so that few slots still give every SM work.
inline constexpr Tiling kNarrow{.slots = 16, .bands = 1, .warp_halves = 2, .k_parts = 4, .stages = 3, .ctas_per_sm = 4};
inline constexpr Tiling kMiddle{.slots = 64, .bands = 2, .warp_halves = 1, .k_parts = 1, .stages = 4, .ctas_per_sm = 3};
// Two small CTAs beat one of twice the rows, since one multiplies while the other waits at its barrier. With
// three stages, both fit an A100's SM.
inline constexpr Tiling kWide{.slots = 128, .bands = 2, .warp_halves = 1, .k_parts = 1, .stages = 3, .ctas_per_sm = 2};
inline constexpr Tiling kNarrowInt8{
    .slots = 16, .bands = 2, .warp_halves = 1, .k_parts = 1, .stages = 4, .ctas_per_sm = 4, .int8 = true};
inline constexpr Tiling kMiddleInt8{
    .slots = 64, .bands = 2, .warp_halves = 1, .k_parts = 1, .stages = 3, .ctas_per_sm = 2, .int8 = true};

// With no split of K.
double estimate_us(const Tiling& tiling, const Problem& problem, const Device& device);

struct SplitOfK {
  int parts = 1;
  int32_t whole_row_tasks = 0;  // The first rows fill whole waves, in a launch of their own that does not split.
  double us = 0;
};

// The split of a dense GEMM that is estimated fastest. No part is empty.
SplitOfK best_split(const Tiling& tiling, const Problem& problem, const Device& device);
// The same, without a search if this thread has lately asked for it.
SplitOfK recent_split(const Tiling& tiling, const Problem& problem, const Device& device);

// The grid has CTAs for this many token tiles.
int32_t grid_tiles(const Tiling& tiling, const cuda::Schedule& schedule, int64_t row_tasks, const Problem& problem,
                   const Device& device);

}  // namespace blockscale::sm80
