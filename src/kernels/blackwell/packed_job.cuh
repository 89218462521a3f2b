// Packed weights (A) times slots (B): the dense and grouped GEMM, and each half of a layer.
//
// A job tells a back end's kernel what its tasks are, fills its stages, and stores its accumulators. The CTAs of a
// cluster take adjacent rows of the weights and share the slots.
#pragma once

#include "kernels/blackwell/ring.cuh"
#include "kernels/blackwell/tile_layout.h"
#include "kernels/cuda/moe/store_fragments.cuh"

namespace blockscale::blackwell {

// How the slots' rows come. Rows that lie in order need no gather4.
enum class RowCopy : uint8_t { kBoxes, kGather4, kCpAsync };

inline constexpr int kBoxLines = 32;

struct PackedParams {
  TensorMap weights;  // Only block-scaled MMAs read their weights through a map.
  TensorMap input;    // It is unused if the rows come by cp.async.
  cuda::Schedule schedule;
  cuda::GemmParams product;
  cuda::InputScales scales;
  RowCopy row_copy;
};

template <class Pair, int kMostLines, int kClusterCtas>
class PackedJob {
 public:
  using Operands = Pair;
  using Params = PackedParams;
  static constexpr int kLines = kMostLines;
  static constexpr int kCtas = kClusterCtas;
  static constexpr bool kOftenNarrow = true;  // Whether skipping the MMAs of absent lines is worth its code.
  static constexpr int kProducerRegisters = 56;
  static constexpr int kProducers = 128;
  static constexpr int kFullArrivals = kProducers + 1;  // Each one's cp.async, and the count of the other bytes.

  struct Task {
    cuda::TokenTile tile;
    int row;  // Past the end for the last CTA of a cluster, if the rows do not divide evenly.
    int stages;
    int lines;
  };

  // Tasks run down raster groups of tiles, so that those that run at once share their operands in L2.
  template <class Visit>
  __device__ static void for_each_task(const Params& params, Visit visit) {
    constexpr int kRasterTiles = 16;
    const int32_t tiles = params.schedule.tile_count();
    const uint32_t row_tasks = ceil_div(params.product.rows, kCtas * kTaskRows);
    uint32_t in_raster_group = blockIdx.x / kCtas;
    for (int32_t first = 0; first < tiles; first += kRasterTiles) {
      const uint32_t height = min(kRasterTiles, tiles - first);
      for (; in_raster_group < height * row_tasks; in_raster_group += gridDim.x / kCtas) {
        const cuda::TokenTile tile =
            params.schedule.tile(first + static_cast<int32_t>(in_raster_group % height), tiles);
        const auto row = static_cast<int>((in_raster_group / height * kCtas + blockIdx.x % kCtas) * kTaskRows);
        visit(Task{tile, row, ceil_div(params.product.k, Pair::kStageK), tile.slots});
      }
      in_raster_group -= height * row_tasks;
    }
  }

  // Whether threads write a part of a stage, beside TMA.
  __device__ static bool threads_copy(const Params& params) {
    return Pair::kScaled || params.row_copy == RowCopy::kCpAsync;
  }

  __device__ static void prefetch_maps(const Params& params) {
    if (Pair::kScaled) prefetch_map(params.weights);
    if (params.row_copy != RowCopy::kCpAsync) prefetch_map(params.input);
  }

  // A thread looks after one slot. Lines past the last slot are left as they are: their accumulators are never stored.
  template <class Ring>
  __device__ static void load(const Params& params, const Task& task, Ring& ring) {
    const int row = input_row(params, task, thread());
    if (params.row_copy == RowCopy::kCpAsync) return load_by_threads(params, task, row, ring);
    const bool gathers = params.row_copy == RowCopy::kGather4;
    const int copy_lines = gathers ? 4 : kBoxLines;
    const bool copies = thread() < task.lines && thread() % (copy_lines * kCtas) == copy_lines * (blockIdx.x % kCtas);
    const int4 rows{row, __shfl_down_sync(~0U, row, 1), __shfl_down_sync(~0U, row, 2), __shfl_down_sync(~0U, row, 3)};
    fill_stages(params, task, row, round_up(task.lines, copy_lines) * Pair::kLineBytes, ring, [&](int byte) {
      const uint32_t to = ring.b() + thread() * Pair::kLineBytes;
      if (copies && gathers) copy_four_rows<kCtas>(to, params.input, byte, rows, ring.full());
      if (copies && !gathers) copy_box<kCtas>(to, params.input, byte, row, 0, ring.full());
    });
  }

  // `row` and `line` are the first of the warp's, within the task.
  template <int kCount>
  __device__ __forceinline__ static void store(const Params& params, const Task& task, int row, int line,
                                               Accumulators<kCount>& acc) {
    if constexpr (Pair::kScaled && Pair::kA == Format::kNvfp4) {
#pragma unroll
      for (int index = 0; index < kCount / 4; ++index) {
        const float scale =
            params.scales.rows[input_row(params, task, line + index / 2 * 8 + thread() % 4 * 2 + index % 2)];
#pragma unroll
        for (int part = 0; part < 4; ++part) acc[part / 2][index / 2][part % 2 * 2 + index % 2] *= scale;
      }
    }
    const cuda::FragmentPlace place{group_of(params, task), task.row + row + thread() % 32 / 4 * 4,
                                    task.tile.first_slot + line, task.lines - line};
    // One kernel serves both 16-bit types, so the epilogue reads the type at run time.
    cuda::store_fragment_tile<kCount, DType{}>(params.product, place,
                                               [&](int pair, int j, int i) { return acc[pair][j][i]; });
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x % kProducers); }

  __device__ static const std::byte* group_of(const Params& params, const Task& task) {
    return params.product.weights + task.tile.group * params.product.group_bytes;
  }

  __device__ static int input_row(const Params& params, const Task& task, int line) {
    const int slot = task.tile.first_slot + min(line, task.lines - 1);
    return params.product.input_rows != nullptr ? params.product.input_rows[slot] : slot;
  }

  // A warp copies its own 32 lines, with adjacent threads on one line.
  template <class Ring>
  __device__ static void load_by_threads(const Params& params, const Task& task, int row, Ring& ring) {
    constexpr int kPieces = Pair::kLineBytes / 16;
    constexpr int kLinesAtOnce = 32 / kPieces;
    const int line = thread() / 32 * 32 + thread() % 32 / kPieces;
    const int own_byte = thread() % kPieces * 16;
    const std::byte* rows[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      rows[i] = params.product.input +
                __shfl_sync(~0U, row, line + i * kLinesAtOnce) * params.product.input_stride_bytes + own_byte;
    }
    fill_stages(params, task, row, 0, ring, [&](int byte) {
      const bool past_k = !Pair::kScaled && byte + own_byte >= 2 * params.product.k;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        copy_16_bytes(ring.b() + swizzled<Pair::kLineBytes>(line + i * kLinesAtOnce, own_byte), rows[i] + byte,
                      line + i * kLinesAtOnce < task.lines, past_k);
      }
    });
  }

  // copy_lines(byte of each row) issues this thread's share of B, of which the barrier counts `line_bytes` in all.
  template <class Ring, class CopyLines>
  __device__ static void fill_stages(const Params& params, const Task& task, int row, int line_bytes, Ring& ring,
                                     CopyLines copy_lines) {
    constexpr int kScaleBytes = 4 * Pair::kScaleTiles;  // Each line has this many in a stage.
    const uint8_t* scales = params.scales.blocks + int64_t{row} * kScaleBytes;
    const int64_t stage_scale_bytes = int64_t{params.product.input_count} * kScaleBytes;
#pragma unroll 1
    for (int stage = 0; stage < task.stages; ++stage, scales += stage_scale_bytes, ring.advance()) {
      ring.wait_until_empty();
      if (thread() == 0) barrier_arrive_expecting(ring.full(), line_bytes + copy_weights(params, task, stage, ring));
      copy_lines(stage * Pair::kLineBytes);
      // TMA cannot gather these: 16 bytes of a tile belong to four lines.
#pragma unroll
      for (int tile = 0; tile < Pair::kScaleTiles && thread() < task.lines; ++tile) {
        copy_4_bytes(ring.b_scales() + tile * kScaleTileBytes + scale_word_offset(thread()), scales + 4 * tile);
      }
      barrier_arrive_after_copies(ring.full());
    }
  }

  // Returns the bytes that it asked for.
  template <class Ring>
  __device__ static int copy_weights(const Params& params, const Task& task, int stage, const Ring& ring) {
    const cuda::GemmParams& product = params.product;
    if (task.row >= product.rows) return 0;
    if constexpr (Pair::kScaled) {
      constexpr int kScaleBytes = Pair::kScaleTiles * kScaleTileBytes;
      const TileLayout layout{Pair::kA, product.rows, product.k, product.has_bias};
      const int tile = task.row / kTaskRows * task.stages + stage;
      copy_codes<Pair::kA, Pair::kB>(ring.a(), params.weights, 0, tile * kTaskRows, task.tile.group, ring.full());
      copy_bytes(ring.a_scales(), group_of(params, task) + layout.scales_offset(tile), kScaleBytes, ring.full());
      return kTaskRows * code_bytes(Pair::kA, kScaledK) + kScaleBytes;
    } else {
      using namespace cuda::bands;
      const std::byte* const chunk = group_of(params, task) + bands_offset(Pair::kA, product.rows, product.has_bias) +
                                     (int64_t{task.row / kBandRows} * task.stages + stage) * Pair::kChunkBytes;
      copy_bytes(ring.a(), chunk, Pair::kChunkBytes, ring.full());
      if (task.row + kBandRows >= product.rows) return Pair::kChunkBytes;
      copy_bytes(ring.a() + Pair::kChunkBytes, chunk + task.stages * Pair::kChunkBytes, Pair::kChunkBytes, ring.full());
      return 2 * Pair::kChunkBytes;
    }
  }
};

}  // namespace blockscale::blackwell
