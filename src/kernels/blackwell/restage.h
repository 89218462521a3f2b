// Copies what TMA cannot read of a matmul's operands: misaligned codes, and linear or ragged scales.
#pragma once

#include "kernels/blackwell/operands.h"
#include "kernels/cuda/matmul/batch.h"
#include "kernels/kernel.h"

namespace blockscale::blackwell {

constexpr int64_t chunks_of(int64_t k) { return std::max<int64_t>(ceil_div(k, kScaledK), 1); }

// Restaged operands are row-wise with tiled scales, and padded with zeros to whole chunks.
constexpr int64_t row_bytes_of(Format format, int64_t k) { return code_bytes(format, chunks_of(k) * kScaledK); }
constexpr int64_t scale_bytes_of(Format format, int64_t lines, int64_t k) {
  return ceil_div(lines, kTaskRows) * chunks_of(k) * scale_tiles_of(format) * kScaleTileBytes;
}
constexpr int64_t staged_bytes(Format format, int64_t lines, int64_t k) {
  return scale_bytes_of(format, lines, k) + round_up(lines * row_bytes_of(format, k), 256);
}

// A block takes one chunk of 128 lines.
struct Restaging {
  InputMatrix matrix;
  uint8_t* codes;  // Null for what stays in place.
  uint8_t* scales;
  int64_t end_tile;  // Numbered through the launch.
};

struct RestageParams {
  int64_t tiles;
  std::array<Restaging, 2 * cuda::MatmulBatch::kMostProducts> operands;
};

LaunchCode launch_restage(const RestageParams& params, const Device& device, void* stream);

}  // namespace blockscale::blackwell
