// What a launch is told, and the order of its jobs. Plain arithmetic, shared by the host and the device.
//
// A task is one token tile times the bands that a block multiplies at once. A job is a run of tasks of one token tile.
#pragma once

#include "kernels/cuda/work.h"
#include "kernels/sm90/layout.h"

namespace blockscale::sm90 {

inline constexpr int kMaxStages = 8;
inline constexpr int kTokenChunkBytes = kChunkK * 2;  // One slot's share of a chunk: a row of the 128-byte swizzle.
inline constexpr int kSwizzleBytes = cuda::kSlotStep * kTokenChunkBytes;

struct Tiling {
  int warpgroups;  // That multiply.
  int pairs;       // Of rows, per thread; also the bands per warpgroup.
  int max_slots;

  constexpr int bands() const { return warpgroups * pairs; }
  // Warpgroups that hold a band each can instead share one, and split its K.
  constexpr bool splits_k() const { return pairs == 1; }
};

struct Phase {
  cuda::Product product;
  int32_t chunks;
  int32_t bands;
  int32_t k_ways_log2;
  int32_t task_bands;
  int32_t job_bands;
  int32_t jobs;  // Per token tile.
  bool vector_stores;

  constexpr int32_t tasks() const { return ceil_div(bands, task_bands); }
};

struct Params {
  cuda::Schedule schedule;
  std::array<Phase, 2> phases;  // A GEMM's second has no jobs.
  int32_t lag_tiles;            // How far the second phase runs behind the first.
  int32_t stages;
  int32_t stage_bytes;
  Swiglu swiglu;
};

// A stage is [chunk][slot] of tokens, then [band][chunk] of weights. The fewer the slots, the more chunks it holds.
constexpr int32_t stage_chunks(int32_t stage_bytes, Format format, const Phase& phase, int32_t slots) {
  const int32_t bytes = round_up(slots, cuda::kSlotStep) * kTokenChunkBytes + phase.task_bands * chunk_bytes(format);
  return stage_bytes / bytes >> phase.k_ways_log2 << phase.k_ways_log2;
}

struct Job {
  int32_t phase;
  int32_t token_tile;
  int32_t first_band;
};

constexpr uint32_t job_count(const Params& params, int32_t token_tiles) {
  return static_cast<uint32_t>(token_tiles) * (params.phases[0].jobs + params.phases[1].jobs);
}

// Jobs go tile by tile: a tile's first phase, then the second phase of the tile `lag_tiles` before it, whose input is
// by then finished and still in L2. So a job needs only jobs of a lower number.
constexpr Job job_at(const Params& params, int32_t token_tiles, uint32_t number) {
  const uint32_t first_jobs = params.phases[0].jobs;
  const uint32_t second_jobs = params.phases[1].jobs;
  const uint32_t lag = params.lag_tiles < token_tiles ? params.lag_tiles : token_tiles;
  const uint32_t mixed_tiles = token_tiles - lag;
  const auto job = [&](int32_t phase, uint32_t tile, uint32_t index) {
    return Job{phase, static_cast<int32_t>(tile), static_cast<int32_t>(index) * params.phases[phase].job_bands};
  };
  if (number < lag * first_jobs) return job(0, number / first_jobs, number % first_jobs);
  number -= lag * first_jobs;
  const uint32_t both = first_jobs + second_jobs;
  if (number < mixed_tiles * both) {
    const uint32_t index = number % both;
    return index < first_jobs ? job(0, lag + number / both, index) : job(1, number / both, index - first_jobs);
  }
  number -= mixed_tiles * both;
  return job(1, mixed_tiles + number / second_jobs, number % second_jobs);
}

}  // namespace blockscale::sm90
