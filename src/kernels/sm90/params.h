// What a launch is told, and the order of its tasks. Plain arithmetic, shared by the host and the device.
//
// A task is one token tile times the bands that a CTA multiplies at once.
#pragma once

#include "kernels/cuda/moe/work.h"
#include "kernels/cuda/weights/band_layout.h"

namespace blockscale::sm90 {

using namespace cuda::bands;

// Fewer and larger stages measure better: opening one costs the multiplying warps about 100 cycles.
inline constexpr int kStages = 4;
// Two keep DRAM busy. More only queue up in front of the CTA's other loads: its tickets, tiles and tokens.
inline constexpr int kStagesInFlight = 2;
inline constexpr int kTokenChunkBytes = kChunkK * 2;  // A slot's part of a chunk is one row of the 128-byte swizzle.
inline constexpr int kSwizzleBytes = cuda::kSlotStep * kTokenChunkBytes;

struct Tiling {
  int warpgroups;  // This many warpgroups issue MMAs.
  int pairs;       // A thread holds this many pairs of rows, and a warpgroup this many bands.
  int k_ways;      // With more than 1, the warpgroups share a band and take turns at its chunks.
  int max_slots;
  bool gathers = false;  // Otherwise its tokens come by TMA, and it is a tiling of the GEMM kernel.
  int ctas_per_sm = 1;
  bool fp8 = false;  // Its tokens are E4M3. What the kernel calls a chunk then has twice the k: two of the layout's.

  constexpr int bands() const { return warpgroups * pairs / k_ways; }
  // The widths of its MMAs are multiples of this.
  constexpr int slot_step() const { return !gathers && max_slots > 32 ? 16 : cuda::kSlotStep; }
  constexpr Tiling on_fp8() const { return {warpgroups, pairs, k_ways, max_slots, gathers, ctas_per_sm, true}; }

  // A stage is [chunk][slot] of tokens, then [band][chunk] of weights. The fewer the slots, the more chunks it holds.
  constexpr int slot_bytes(int slots) const { return round_up(slots, slot_step()) * kTokenChunkBytes; }
  constexpr int weight_bytes(Format format) const { return (fp8 ? 2 : 1) * chunk_bytes(format); }
  constexpr int stage_bytes_per_chunk(Format format, int slots) const {
    return slot_bytes(slots) + bands() * weight_bytes(format);
  }
  constexpr int chunks_in(int stage_bytes, Format format, int slots) const {
    constexpr int kMostPerWarp = 4;  // A stage's loop is unrolled.
    return std::min(stage_bytes / stage_bytes_per_chunk(format, slots) / k_ways, int{kMostPerWarp}) * k_ways;
  }
};

struct Phase {
  cuda::GemmParams product;
  int32_t multipliers_offset;
  int32_t biases_offset;
  int32_t bands_offset;
  int32_t band_bytes;
  int32_t input_halves;  // A row of the input is this many 16-bit units long.
  int32_t chunks;
  int32_t bands;
  int32_t tasks;  // Each token tile has this many.
  bool vector_stores;
};

struct Params {
  cuda::TileList list;
  std::array<Phase, 2> phases;  // A grouped GEMM's second has no tasks.
  cuda::InputScales scales;     // Only E4M3 tokens have these.
};

struct TaskPlace {
  int32_t phase;
  int32_t token_tile;
  int32_t row_tile;
};

constexpr uint32_t task_count(const Params& params, int32_t token_tiles) {
  return static_cast<uint32_t>(token_tiles) * (params.phases[0].tasks + params.phases[1].tasks);
}

// Phase by phase, so a task needs only tasks of a lower number. Rows run fastest, so CTAs share their tokens in L2.
constexpr TaskPlace task_at(const Params& params, int32_t token_tiles, uint32_t number) {
  const uint32_t first_tasks = static_cast<uint32_t>(token_tiles) * params.phases[0].tasks;
  const int32_t phase = number < first_tasks ? 0 : 1;
  const uint32_t index = number - phase * first_tasks;
  const uint32_t tasks = params.phases[phase].tasks;
  return {phase, static_cast<int32_t>(index / tasks), static_cast<int32_t>(index % tasks)};
}

}  // namespace blockscale::sm90
