// What the kernels that make tiles share, and how those that multiply them find a task's.
#pragma once

#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/matmul/tasks.cuh"
#include "kernels/cuda/matmul/tiling.h"

namespace blockscale::cuda {

inline constexpr int kTilingThreads = 256;

// The part of a stored matrix that becomes one tile. A column-wise one's first row is a multiple of 8.
struct TileJob {
  const TiledOperand& operand;
  int64_t first_row;
  int32_t rows;  // These two count what the matrix or group has from there on, which may be more than a tile takes.
  int32_t cols;
  int32_t first_col;
  std::byte* tile;

  // Lane t of a quad gets the MMA's columns 8j + 2t and 8j + 2t + 1, so line 8t + 2j + i goes there.
  __device__ void store(uint32_t line, uint32_t chunk, const uint32_t (&words)[4]) const {
    if (operand.is_b) line = (line & ~0x1EU) | (line >> 2 & 6) | (line << 2 & 0x18);
    __stwb(reinterpret_cast<uint4*>(tile + swizzled_offset(line, chunk)), {words[0], words[1], words[2], words[3]});
  }
};

// Those of four adjacent columns. In the tiled layout, consecutive lines of an aligned 32 lie 16 bytes apart.
__device__ __forceinline__ void load_column_scales(const InputMatrix& matrix, int64_t col, int64_t row,
                                                   uint32_t (&scales)[4]) {
  const uint8_t* const first = &matrix.scale(col, row / 32);
#pragma unroll
  for (int j = 0; j < 4; ++j) scales[j] = first[matrix.scale_layout == ScaleLayout::kLinear ? j : 16 * j];
}

// Waits for the previous kernel, and gives this CTA's job. Its tile is null if that lies past the last strip.
template <class Tile>
__device__ __forceinline__ TileJob own_tile(const TilingParams& params) {
  int index = 0;
  while (blockIdx.x >= params.operands[index].end_tile) ++index;
  const TiledOperand& operand = params.operands[index];
  const bool columnwise = operand.matrix.columnwise;
  const auto own = static_cast<uint32_t>(blockIdx.x - (index > 0 ? params.operands[index - 1].end_tile : 0));
  const uint32_t line_of_stack = own / operand.k_tiles;
  const auto k_tile = static_cast<int32_t>(own % operand.k_tiles);
  const auto line_tile = static_cast<int32_t>(line_of_stack % operand.line_tiles);
  const int32_t row = columnwise ? k_tile * Tile::kK : line_tile * kTileLines;
  const int32_t col = columnwise ? line_tile * kTileLines : k_tile * Tile::kK;
  TileJob job{.operand = operand,
              .first_row = int64_t{line_of_stack / operand.line_tiles} * operand.member_rows + row,
              .rows = operand.member_rows - row,
              .cols = static_cast<int32_t>(operand.matrix.cols) - col,
              .first_col = col,
              .tile = operand.tiles + int64_t{own} * Tile::kBytes};
  wait_for_previous_kernel();
  if (operand.strips.groups != 0) {
    const int32_t strip = columnwise ? k_tile : line_tile;
    const TokenTile listed = operand.strips.list[strip];
    if (strip >= operand.strips.count()) job.tile = nullptr;
    job.first_row = listed.first_slot;
    job.rows = listed.slots;
  }
  return job;
}

// No workspace holds more tiles than a grid has CTAs.
inline LaunchCode launch_tiling(void (*kernel)(TilingParams), const TilingParams& params, const Device& device,
                                void* stream) {
  return launch_chained(kernel, {params.tiles, kTilingThreads}, device, stream, params);
}

// One CTA's share of a task: a line of A's tiles, times the task's lines of B's.
struct TileTask {
  const TiledMatmul& product;
  int32_t group;
  int32_t row;  // These three are of the output. With nothing to store, `end_row` is `row`.
  int32_t end_row;
  int32_t col;
  int32_t k_tiles;  // It may be 0.
  int64_t a;        // These two count tiles from each operand's first.
  int64_t b;
  bool shares_b;  // Every CTA of the task has the same B.

  __device__ MatmulEpilogue epilogue(DType dtype) const { return {product, dtype, group, end_row}; }
};

// A task is a square of kCtas lines of tiles. Calls run(share) unless the task lies past the last strip. A CTA whose
// own line lies past it repeats the one before.
template <int kCtas, class Run>
__device__ __forceinline__ void with_share(const MatmulBatch& batch, int64_t task, int rank, Run run) {
  constexpr int kSide = kCtas * kTileLines;
  auto [product, number] = find_product(batch, task);
  const Strips& strips = product.strips;
  const int32_t rows = product.split == Split::kRows ? strips.most * kTileLines : product.m;
  TileTask share{.product = product, .k_tiles = product.k_tiles, .shares_b = true};
  if (product.split == Split::kSums) {
    const uint32_t group_tasks = ceil_div(product.m, kSide) * ceil_div(product.n, kSide);
    share.group = static_cast<int32_t>(number / group_tasks);
    number %= group_tasks;
    share.a = share.b = strips.firsts[share.group];
    share.k_tiles = strips.firsts[share.group + 1] - strips.firsts[share.group];
  }
  const MatmulTask place = rasterize<kSide, kSide>(product, number, rows);
  const int32_t lines = product.split == Split::kRows ? strips.count() : ceil_div(product.m, kTileLines);
  const int32_t first_line = place.row / kTileLines;
  if (first_line >= lines) return;
  const int32_t line = min(first_line + rank, lines - 1);
  int64_t b_line = place.col / kTileLines;
  share.col = place.col;
  if (product.split == Split::kRows) {
    const TokenTile strip = strips.list[line];
    share.group = strip.group;
    share.row = strip.first_slot;
    share.end_row = strip.first_slot + strip.slots;
    share.shares_b = strips.list[first_line].group == strips.list[min(first_line + kCtas, lines) - 1].group;
    b_line += int64_t{strip.group} * ceil_div(product.n, kTileLines);
  } else {
    share.row = share.group * product.m + line * kTileLines;
    share.end_row = (share.group + 1) * product.m;
  }
  if (line != first_line + rank) share.end_row = share.row;
  share.a += int64_t{line} * product.k_tiles;
  share.b += b_line * product.k_tiles;
  run(share);
}

}  // namespace blockscale::cuda
