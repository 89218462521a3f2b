// Two block-scaled matrices, read where they lie: the matmul, one product or a group. packed_job.cuh says what a job
// is.
//
// A stage of a column-wise operand is the transpose of the usual one: a line of shared memory for each k.
#pragma once

#include "kernels/blackwell/matmul.h"
#include "kernels/blackwell/ring.cuh"
#include "kernels/cuda/common/reduce.cuh"
#include "kernels/cuda/matmul/tasks.cuh"

namespace blockscale::blackwell {

struct MatmulTask {
  int product;
  int row;
  int col;
  int chunks;
  int lines;
  bool a_columnwise;
  bool b_columnwise;
};

// Where an operand's next box lies in its map.
class BoxCursor {
 public:
  // The box starts at `line`, and `skipped` of its map's rows further on.
  __device__ BoxCursor(bool columnwise, int line, int skipped, int line_bytes)
      : col(columnwise ? line : 0),
        row((columnwise ? 0 : line) + skipped),
        col_step_(columnwise ? 0 : line_bytes),
        row_step_(columnwise ? kScaledK : 0) {}

  __device__ void advance() {
    col += col_step_;
    row += row_step_;
  }

  int col;
  int row;

 private:
  int col_step_;
  int row_step_;
};

// One thread loads both operands. With multicast each CTA loads half of B and of its scales, for both. A pair's CTAs
// each load their own half of B, but both need all its scales.
template <class Pair, int kRows, Sharing kSharing>
class MatmulLoader {
 public:
  static constexpr int kLineBytes = Pair::kLineBytes;

  __device__ MatmulLoader(const MatmulParams& params, const MatmulTask& task)
      : maps_(params.maps[task.product].data()),
        a_(task.a_columnwise, task.row, 0, kLineBytes),
        b_(task.b_columnwise, task.col + HeldLines<kSharing>(task.lines).first, slice() * kBoxRows, kLineBytes) {
    const cuda::TiledMatmul& product = params.batch.products[task.product];
    const auto scales_of = [&](int line, int lines) {
      return int64_t{min(line, lines - 1) / kScaleTileLines} * task.chunks * kChunkScaleBytes;
    };
    a_scales_ = product.a_tiles + scales_of(task.row, product.m);
    b_scales_ = product.b_tiles + scales_of(task.col + half() * kScaleTileLines, product.n);
  }

  template <class Ring>
  __device__ void issue(const Ring& ring, bool whole) {
    const int scale_bytes = whole ? kStageScaleBytes : kChunkScaleBytes;
    const int skipped_bytes = slice() * scale_bytes / kSlices;
    barrier_arrive_expecting(ring.full(), kCodeBytes + (1 + mma_ctas_of(kSharing)) * scale_bytes);
    copy_codes<Pair::kA, Pair::kB>(ring.a(), maps_[0], a_.col, a_.row, 0, ring.full());
    copy_codes<Pair::kB, Pair::kA, kSlices>(ring.b() + slice() * kBoxRows * kLineBytes, maps_[1], b_.col, b_.row, 0,
                                            ring.full());
    copy_bytes(ring.a_scales(), a_scales_, scale_bytes, ring.full());
    copy_bytes<ctas_of(kSharing)>(ring.b_scales() + half() * kStageScaleBytes + skipped_bytes,
                                  b_scales_ + skipped_bytes, scale_bytes / kSlices, ring.full());
    a_.advance();
    b_.advance();
    a_scales_ += kStageScaleBytes;
    b_scales_ += kStageScaleBytes;
  }

 private:
  static constexpr int kSlices = receivers_of(kSharing);
  static constexpr int kBoxRows = kHeldLines / kSlices;
  static constexpr int kChunkScaleBytes = Pair::kChunkScaleTiles * kScaleTileBytes;
  static constexpr int kStageScaleBytes = Pair::kChunks * kChunkScaleBytes;
  // TMA counts a short stage's zeros too.
  static constexpr int kCodeBytes =
      Pair::kChunks * (kRows * code_bytes(Pair::kA, kScaledK) + kHeldLines * code_bytes(Pair::kB, kScaledK));

  __device__ static int slice() { return kSharing == Sharing::kMulticast ? rank_in_cluster<kSharing>() : 0; }
  __device__ static int half() { return kSharing == Sharing::kPair ? rank_in_cluster<kSharing>() : 0; }

  const TensorMap* maps_;
  BoxCursor a_;
  BoxCursor b_;
  const std::byte* a_scales_;
  const std::byte* b_scales_;
};

class MatmulStorer {
 public:
  static constexpr int kRoomBytes = 0;
  static constexpr bool kTakesRows = true;  // It stores most quickly if each thread has a row of its own.

  // `row` is the first of the warp's, within the task.
  __device__ MatmulStorer(const MatmulParams& params, const MatmulTask& task, int row)
      : epilogue_(params.batch.products[task.product], params.batch.dtype), row_(task.row + row), col_(task.col) {}

  __device__ static float scales_from(int /*line*/) { return 1; }

  __device__ __forceinline__ void store_row(int line, const float (&sums)[32]) const {
    epilogue_.store_row(row_ + lane(), col_ + line, sums,
                        [](std::byte* to, const std::array<uint32_t, 8>& words) { store_sector(to, words); });
  }

  template <int kCount>
  __device__ __forceinline__ void store(int line, Accumulators<kCount>& acc, const float* /*scales*/,
                                        Room /*room*/) const {
#pragma unroll
    for (int index = 0; index < kCount / 4; ++index) transpose_in_quad(&acc[index / 4 % 2][index / 8 * 4], index % 4);
    epilogue_.store_all<4, kCount / 32>(row_ + lane() / 4, col_ + line + lane() % 4 * 8, [&](int r, int run, int i) {
      return acc[r / 2][4 * run + i / 2][r % 2 * 2 + i % 2];
    });
  }

 private:
  // Afterwards, results[j][i] of a quad's thread t is what results[t][i] of its thread j was: 8 adjacent columns.
  __device__ __forceinline__ static void transpose_in_quad(float (*results)[4], int i) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
      const bool upper = (threadIdx.x & bit) != 0;
#pragma unroll
      for (const int j : {0, 3 - bit}) {
        float& low = results[j][i];
        float& high = results[j + bit][i];
        const float received = cuda::exchange(upper ? low : high, bit);
        low = upper ? received : low;
        high = upper ? high : received;
      }
    }
  }

  cuda::MatmulEpilogue epilogue_;
  int row_;
  int col_;
};

template <class Pair, int kRowsOfA, Sharing kOfB = Sharing::kNone>
class MatmulJob {
 public:
  using Operands = Pair;
  using Params = MatmulParams;
  using Task = MatmulTask;
  using Loader = MatmulLoader<Pair, kRowsOfA, kOfB>;
  using Storer = MatmulStorer;
  static constexpr int kRows = kRowsOfA;
  static constexpr int kLines = kHeldLines * mma_ctas_of(kOfB);
  static constexpr Sharing kSharing = kOfB;
  static constexpr bool kOftenNarrow = false;
  static constexpr bool kLoadsRows = false;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kFullArrivals = 1;

  template <class Visit>
  __device__ static void for_each_task(const Params& params, Visit visit) {
    constexpr int kCtas = ctas_of(kSharing);
    for (int64_t index = blockIdx.x / kCtas; index < params.batch.tasks; index += gridDim.x / kCtas) {
      const auto [product, number] = cuda::find_product(params.batch, index);
      const auto which = static_cast<int>(&product - params.batch.products.data());
      const Reading& reading = params.readings[which];
      const cuda::MatmulTask place =
          cuda::rasterize<kCtas * kRows, kLines>(product, number, product.m, reading.raster_tasks);
      visit(Task{.product = which,
                 .row = place.row + rank_in_cluster<kSharing>() * kRows,
                 .col = place.col,
                 .chunks = product.k_tiles,
                 .lines = min(kLines, product.n - place.col),
                 .a_columnwise = !is_fp4(Pair::kA) && reading.a_columnwise,
                 .b_columnwise = !is_fp4(Pair::kB) && reading.b_columnwise});
    }
  }

  __device__ static bool threads_copy(const Params& /*params*/) { return false; }

  __device__ static void prefetch_maps(const Params& params) {
    for (const TensorMap& map : params.maps[0]) prefetch_map(map);
  }
};

}  // namespace blockscale::blackwell
