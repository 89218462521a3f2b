// What fills a stage of a product with packed weights: one thread loads the weights, and a warpgroup the slots' rows.
//
// A loader is made for each task, and works out its addresses then. Its issue() requests one stage, steps to the next,
// and arrives on the stage's full barrier. An FP4 stage lasts 128 cycles on a B200, so issue() does little else.
#pragma once

#include "kernels/blackwell/packed_tasks.cuh"
#include "kernels/blackwell/ring.cuh"
#include "kernels/blackwell/tile_layout.h"

namespace blockscale::blackwell {

inline constexpr int kRowThreads = 128;

// The bytes of the slots' rows that TMA brings to a stage. The weights' loader announces them with its own.
template <class Pair>
__device__ int tma_row_bytes(const PackedParams& params, const PackedTask& task) {
  if (params.row_copy == RowCopy::kCpAsync) return 0;
  const int lines = params.row_copy == RowCopy::kGather4
                        ? round_up(task.lines, lines_per_copy(RowCopy::kGather4, Pair::kLineBytes))
                        : round_up(task.lines, lines_per_copy(RowCopy::kBoxes, Pair::kLineBytes));
  return lines * Pair::kLineBytes;
}

// Loads the codes and the scales of a tile. Rows past the end are never stored, so the last tile stands in for them,
// which saves a branch at every stage.
template <class Pair>
class TileLoader {
 public:
  __device__ TileLoader(const PackedParams& params, const PackedTask& task)
      : map_(params.weights),
        group_(task.group),
        bytes_(kTaskRows * code_bytes(Pair::kA, kScaledK) + kScaleBytes + tma_row_bytes<Pair>(params, task)) {
    const cuda::GemmParams& product = params.product;
    const int tile = min(task.row, product.rows - 1) / kTaskRows * task.stages;
    line_ = tile * kTaskRows;
    scales_ =
        task.weights(params) + TileLayout{Pair::kA, product.rows, product.k, product.has_bias}.scales_offset(tile);
  }

  template <class Ring>
  __device__ void issue(const Ring& ring) {
    barrier_arrive_expecting(ring.full(), bytes_);
    copy_codes<Pair::kA, Pair::kB>(ring.a(), map_, 0, line_, group_, ring.full());
    copy_bytes(ring.a_scales(), scales_, kScaleBytes, ring.full());
    line_ += kTaskRows;
    scales_ += kScaleBytes;
  }

 private:
  static constexpr int kScaleBytes = Pair::kScaleTiles * kScaleTileBytes;

  const TensorMap& map_;
  int group_;
  int bytes_;
  int line_;
  const std::byte* scales_;
};

// Loads a chunk of each of two bands. The last band stands in for those past the end.
template <class Pair>
class BandLoader {
 public:
  __device__ BandLoader(const PackedParams& params, const PackedTask& task)
      : bytes_(Pair::kABytes + tma_row_bytes<Pair>(params, task)) {
    using namespace cuda::bands;
    const cuda::GemmParams& product = params.product;
    const std::byte* const bands = task.weights(params) + bands_offset(Pair::kA, product.rows, product.has_bias);
#pragma unroll
    for (int i = 0; i < kBands; ++i) {
      const int band = min(task.row + i * kBandRows, product.rows - 1) / kBandRows;
      chunks_[i] = bands + int64_t{band} * task.stages * Pair::kChunkBytes;
    }
  }

  template <class Ring>
  __device__ void issue(const Ring& ring) {
    barrier_arrive_expecting(ring.full(), bytes_);
#pragma unroll
    for (int i = 0; i < kBands; ++i) {
      copy_bytes(ring.a() + i * Pair::kChunkBytes, chunks_[i], Pair::kChunkBytes, ring.full());
      chunks_[i] += Pair::kChunkBytes;
    }
  }

 private:
  static constexpr int kBands = kTaskRows / cuda::bands::kBandRows;

  int bytes_;
  const std::byte* chunks_[kBands];
};

// Loads the slots' rows and their scales. Lines past the last slot may hold anything: their accumulators are never
// stored.
//
// The copies are dealt to the warps in turn, so that few slots still keep all four busy. TMA's are dealt to the CTAs of
// the cluster too, and multicast.
template <class Pair, int kLines, int kCtas, RowCopy kRowCopy>
class RowLoader {
 public:
  // The rows of the input that one thread looks up for a task.
  struct Rows {
    int copied;  // A warp's lanes hold the rows of its copies, in order.
    int scaled;  // The thread copies this row's scales.
  };

  __device__ static Rows look_up(const PackedParams& params, const PackedTask& task, int warp) {
    if (task.stages == 0) return {};
    return {task.input_row(params, first_line(warp, lane() / kCopyLines) + lane() % kCopyLines),
            Pair::kScaled ? task.input_row(params, thread()) : 0};
  }

  // `warp` must be uniform. TMA takes its operands from uniform registers, and ptxas wraps a copy in a loop over the
  // lanes unless it knows that they agree.
  __device__ RowLoader(const PackedParams& params, const PackedTask& task, int warp, Rows rows)
      : params_(params),
        map_(pinned(params.input)),
        warp_(warp),
        lines_(uniform(task.lines)),
        scales_(params.scales.blocks + int64_t{rows.scaled} * kScaleBytes) {
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      const auto row = [&](int line) { return __shfl_sync(~0U, rows.copied, copy * kCopyLines + line); };
      if constexpr (kRowCopy == RowCopy::kCpAsync) {
        sources_[copy] = params.product.input + row(lane() / kPieces) * params.product.input_stride_bytes + own_byte();
      } else if constexpr (kRowCopy == RowCopy::kGather4) {
        sources_[copy] = {row(0), row(1), row(2), row(3)};
      } else {
        sources_[copy] = row(0);
      }
    }
  }

  template <class Ring>
  __device__ void issue(const Ring& ring) {
    if constexpr (kRowCopy == RowCopy::kCpAsync) {
      copy_by_threads(ring);
    } else if (elect_one()) {
      copy_by_tma(ring);
    }
    byte_ += Pair::kLineBytes;
    // TMA cannot gather these: 16 bytes of a tile belong to four lines.
#pragma unroll
    for (int tile = 0; tile < Pair::kScaleTiles; ++tile) {
      copy_4_bytes_if(thread() < lines_, ring.b_scales() + tile * kScaleTileBytes + scale_word_offset(thread()),
                      scales_ + 4 * tile);
    }
    scales_ += int64_t{params_.product.input_count} * kScaleBytes;
    // A thread arrives even if it copied nothing. Otherwise the ring could lap it, and it would wait for the wrong
    // phase.
    barrier_arrive_after_copies(ring.full());
  }

 private:
  static constexpr int kWarps = kRowThreads / 32;
  static constexpr int kSharingCtas = kRowCopy == RowCopy::kCpAsync ? 1 : kCtas;
  static constexpr int kCopyLines = lines_per_copy(kRowCopy, Pair::kLineBytes);
  static constexpr int kCopies = ceil_div(kLines, kWarps * kSharingCtas * kCopyLines);  // Each warp has this many.
  static constexpr int kPieces = Pair::kLineBytes / 16;                                 // A line has this many.
  static constexpr int kScaleBytes = 4 * Pair::kScaleTiles;  // Each line has this many in a stage.
  static_assert(kCopies * kCopyLines <= 32 && kLines <= kRowThreads);

  // Where a copy reads: this thread's bytes, four rows, or a box's first row.
  using Source = std::conditional_t<kRowCopy == RowCopy::kCpAsync, const std::byte*,
                                    std::conditional_t<kRowCopy == RowCopy::kGather4, int4, int>>;

  __device__ static int thread() { return static_cast<int>(threadIdx.x % kRowThreads); }
  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }
  __device__ static int own_byte() { return lane() % kPieces * 16; }
  __device__ static int first_line(int warp, int copy) {
    return ((copy * kWarps + warp) * kSharingCtas + static_cast<int>(blockIdx.x % kSharingCtas)) * kCopyLines;
  }

  template <class Ring>
  __device__ void copy_by_tma(const Ring& ring) const {
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      const int line = first_line(warp_, copy);
      const uint32_t to = ring.b() + line * Pair::kLineBytes;
      if (line >= lines_) continue;
      if constexpr (kRowCopy == RowCopy::kGather4) {
        copy_four_rows<kCtas>(to, map_, byte_, sources_[copy], ring.full());
      } else {
        copy_box<kCtas>(to, map_, byte_, sources_[copy], 0, ring.full());
      }
    }
  }

  // Adjacent threads take one line. A warp's copies are whole periods of the swizzle apart.
  template <class Ring>
  __device__ void copy_by_threads(const Ring& ring) {
    constexpr int kLinesApart = kWarps * kCopyLines;
    static_assert(kLinesApart % 8 == 0);
    const int line = thread() / kPieces;
    const uint32_t to = ring.b() + swizzled<Pair::kLineBytes>(line, own_byte());
    const bool past_k = !Pair::kScaled && byte_ + own_byte() >= 2 * params_.product.k;
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      copy_16_bytes(to + copy * kLinesApart * Pair::kLineBytes, sources_[copy], line + copy * kLinesApart < lines_,
                    past_k);
    }
    // If these lie among the copies, ptxas may part a pointer's two registers and move them together for each.
#pragma unroll
    for (const std::byte*& source : sources_) source += Pair::kLineBytes;
  }

  const PackedParams& params_;
  const TensorMap& map_;
  int warp_;
  int lines_;
  int byte_ = 0;  // The stage starts here in each row.
  const uint8_t* scales_;
  Source sources_[kCopies];
};

}  // namespace blockscale::blackwell
