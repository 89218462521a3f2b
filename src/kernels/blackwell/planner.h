// The host's part of a launch: how work is cut for a tiling, and how long that should take.
//
// No Blackwell has timed these models. They count in the portable kernels' unit, and a calibration corrects their
// rates.
#pragma once

#include "kernels/blackwell/operands.h"
#include "kernels/kernel.h"

namespace blockscale::blackwell {

// What the host knows of a compiled kernel.
struct Tiling {
  int rows;   // A CTA's task takes this many of A,
  int lines;  // and at most this many of B.
  Sharing sharing;
  bool scaled;
  int stage_chunks;
  int chunk_k;
  int chunk_line_bytes;
  double mma_cost;  // The time of its 16-bit MMAs, relative to the portable kernels'.

  constexpr int32_t chunks(int64_t k) const { return static_cast<int32_t>(ceil_div(k, chunk_k)); }
  constexpr int32_t part_chunks(int64_t k, int parts) const {
    return round_up(ceil_div(chunks(k), parts), stage_chunks);
  }
};

// How many tasks, up to `most`, can each keep that many bytes in L2 while the other operand streams past them.
inline int32_t raster_height(int64_t task_bytes, int32_t most, const Device& device) {
  const int64_t room_bytes = device.l2_bytes * 2 / 5;  // The other operand and the output take the rest.
  return static_cast<int32_t>(std::clamp<int64_t>(room_bytes / std::max<int64_t>(task_bytes, 1), 1, most));
}

// The parts of K that fill the GPU with a dense GEMM. None is empty.
int32_t parts_of_k(const Tiling& tiling, const Problem& problem, const Device& device);

double packed_estimate_us(const Tiling& tiling, int parts, const Problem& problem, const Device& device);
double matmul_estimate_us(const Tiling& tiling, const Problem& problem, const Device& device);

}  // namespace blockscale::blackwell
