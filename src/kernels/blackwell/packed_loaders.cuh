// What fills a stage of a product with packed weights: one thread loads the weights, and a warpgroup the slots' rows.
//
// A loader is made for each task, and works out its addresses then. Its issue() requests one stage, steps to the next,
// and arrives on the stage's full barrier. A stage may last only 256 cycles on a B200, so issue() does little else.
#pragma once

#include "kernels/blackwell/packed_tasks.cuh"
#include "kernels/blackwell/tile_layout.h"

namespace blockscale::blackwell {

inline constexpr int kRowThreads = 128;

// A warp tests once for this many adjacent lines, and then copies them all. A test costs a quarter of a gather4.
constexpr int lines_per_test(RowCopy copy, int line_bytes, int most_lines) {
  return lines_per_copy(copy, line_bytes) * (copy == RowCopy::kGather4 && most_lines >= 128 ? 2 : 1);
}

// The bytes of the slots' rows that TMA brings to a stage. The weights' loader announces them with its own. A short
// stage gets as many, since TMA fills in zeros past the end of a row.
template <class Pair, int kLines, Sharing kSharing>
__device__ int tma_row_bytes(const PackedParams& params, const PackedTask& task) {
  if (params.row_copy == RowCopy::kCpAsync) return 0;
  const int held = HeldLines<kSharing>(task.lines).count;
  const int lines = params.row_copy == RowCopy::kGather4
                        ? round_up(held, lines_per_test(RowCopy::kGather4, Pair::kLineBytes, kLines))
                        : round_up(held, lines_per_test(RowCopy::kBoxes, Pair::kLineBytes, kLines));
  return lines * Pair::kPanels * Pair::kLineBytes;
}

// Loads the codes and the scales of a tile for each chunk. Rows past the end are never stored, so the last tile stands
// in for them, which saves a branch at every stage.
template <class Pair, int kLines, Sharing kSharing>
class TileLoader {
 public:
  static constexpr int kLineBytes = Pair::kChunkLineBytes;

  __device__ TileLoader(const PackedParams& params, const PackedTask& task)
      : map_(params.weights), group_(task.group), row_bytes_(tma_row_bytes<Pair, kLines, kSharing>(params, task)) {
    const cuda::GemmParams& product = params.product;
    const int tile = min(task.row, product.rows - 1) / kTaskRows * params.chunks + task.first_chunk(params);
    line_ = tile * kTaskRows;
    scales_ =
        task.weights(params) + TileLayout{Pair::kA, product.rows, product.k, product.has_bias}.scales_offset(tile);
  }

  template <class Ring>
  __device__ void issue(const Ring& ring, bool whole) {
    const int chunks = whole ? Pair::kChunks : 1;
    barrier_arrive_expecting(ring.full(), chunks * (kCodeBytes + kScaleBytes) + row_bytes_);
#pragma unroll
    for (int chunk = 0; chunk < Pair::kChunks; ++chunk, line_ += kTaskRows) {
      if (chunk == 0 || whole)
        copy_codes<Pair::kA, Pair::kB>(ring.a() + chunk * Pair::kChunkBytes, map_, 0, line_, group_, ring.full());
    }
    copy_bytes(ring.a_scales(), scales_, chunks * kScaleBytes, ring.full());
    scales_ += Pair::kChunks * kScaleBytes;
  }

 private:
  static constexpr int kCodeBytes = kTaskRows * code_bytes(Pair::kA, kScaledK);  // These two are a chunk's.
  static constexpr int kScaleBytes = Pair::kChunkScaleTiles * kScaleTileBytes;

  const TensorMap& map_;
  int group_;
  int row_bytes_;
  int line_;
  const std::byte* scales_;
};

// Loads a stage's chunks of each of two bands. The last band stands in for those past the end.
template <class Pair, int kLines, Sharing kSharing>
class BandLoader {
 public:
  __device__ BandLoader(const PackedParams& params, const PackedTask& task)
      : row_bytes_(tma_row_bytes<Pair, kLines, kSharing>(params, task)) {
    using namespace cuda::bands;
    const cuda::GemmParams& product = params.product;
    const std::byte* const bands = task.weights(params) + bands_offset(Pair::kA, product.rows, product.has_bias);
#pragma unroll
    for (int i = 0; i < kBands; ++i) {
      const int band = min(task.row + i * kBandRows, product.rows - 1) / kBandRows;
      chunks_[i] = bands + (int64_t{band} * params.chunks + task.first_chunk(params)) * Pair::kChunkBytes;
    }
  }

  template <class Ring>
  __device__ void issue(const Ring& ring, bool whole) {
    const int bytes = whole ? Pair::kBandBytes : Pair::kChunkBytes;
    barrier_arrive_expecting(ring.full(), kBands * bytes + row_bytes_);
#pragma unroll
    for (int i = 0; i < kBands; ++i) {
      copy_bytes(ring.a() + i * Pair::kBandBytes, chunks_[i], bytes, ring.full());
      chunks_[i] += Pair::kBandBytes;
    }
  }

 private:
  static constexpr int kBands = kTaskRows / cuda::bands::kBandRows;

  int row_bytes_;
  const std::byte* chunks_[kBands];
};

// Copies the block scales of all a task's slots, which both CTAs of a pair need. TMA cannot gather these, since 16
// bytes of a tile belong to four lines. Adjacent threads take one row's words, so that a copy touches few lines of the
// cache.
// Lines past the last slot get its scales again, which costs less than a test.
template <class Pair, int kLines>
class ScaleLoader {
  static constexpr int kWords = std::max(Pair::kChunkScaleTiles, 1);  // A row has this many in a chunk.
  static constexpr int kCopyLines = kRowThreads / kWords;
  static constexpr int kCopies = Pair::kScaled ? ceil_div(kLines, kCopyLines) : 0;

 public:
  using Rows = std::array<int, kCopies>;

  __device__ static Rows look_up(const PackedParams& params, const PackedTask& task) {
    Rows rows;
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) rows[copy] = task.input_row(params, copy * kCopyLines + own_line());
    return rows;
  }

  __device__ ScaleLoader(const PackedParams& params, const PackedTask& task, const Rows& rows)
      : chunk_bytes_(int64_t{params.product.input_count} * kWords * 4) {
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      sources_[copy] = params.input_blocks + task.first_chunk(params) * chunk_bytes_ +
                       (int64_t{rows[copy]} * kWords + threadIdx.x % kWords) * 4;
    }
  }

  template <class Ring>
  __device__ void issue(const Ring& ring, bool whole) {
    const uint32_t own = ring.b_scales() + threadIdx.x % kWords * kScaleTileBytes + scale_word_offset(own_line());
#pragma unroll
    for (int chunk = 0; chunk < Pair::kChunks; ++chunk, offset_ += chunk_bytes_) {
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy) {
        const int line = copy * kCopyLines;
        const uint32_t tile = line / kScaleTileLines * Ring::Layout::kAScaleBytes + chunk * kWords * kScaleTileBytes;
        copy_4_bytes_if(chunk == 0 || whole, own + tile + scale_word_offset(line), sources_[copy] + offset_);
      }
    }
  }

 private:
  __device__ static int own_line() { return static_cast<int>(threadIdx.x % kRowThreads / kWords); }

  int64_t chunk_bytes_;
  int64_t offset_ = 0;
  std::array<const uint8_t*, kCopies> sources_;
};

// Loads the slots' rows and their scales. Lines past the last slot may hold anything: their accumulators are never
// stored.
//
// The copies are dealt to the warps in turn, so that few slots still keep all four busy. With multicast, TMA's are
// dealt to the CTAs too.
template <class Pair, int kLines, Sharing kSharing, RowCopy kRowCopy>
class RowLoader {
  using Scales = ScaleLoader<Pair, kLines>;

 public:
  // The rows of the input that one thread looks up for a task.
  struct Rows {
    int copied;  // A warp's lanes hold the rows of its copies, in order.
    typename Scales::Rows scaled;
  };

  __device__ static Rows look_up(const PackedParams& params, const PackedTask& task, int warp) {
    if (task.chunks == 0) return {};
    const int line = first_line(warp, lane() / kCopyLines) + lane() % kCopyLines;
    return {task.input_row(params, HeldLines<kSharing>(task.lines).first + line), Scales::look_up(params, task)};
  }

  // `warp` must be uniform. TMA takes its operands from uniform registers, and ptxas wraps a copy in a loop over the
  // lanes unless it knows that they agree.
  __device__ RowLoader(const PackedParams& params, const PackedTask& task, int warp, const Rows& rows)
      : params_(params),
        map_(pinned(params.input)),
        warp_(warp),
        lines_(uniform(HeldLines<kSharing>(task.lines).count)),
        byte_(uniform(task.first_chunk(params) * Pair::kChunkLineBytes)),
        scales_(params, task, rows.scaled) {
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
  __device__ void issue(const Ring& ring, bool whole) {
    if constexpr (kRowCopy == RowCopy::kCpAsync) {
      copy_by_threads(ring);
    } else if (elect_one()) {
      copy_by_tma(ring);
    }
    byte_ += kStageRowBytes;
    scales_.issue(ring, whole);
    // A thread arrives even if it copied nothing. Otherwise the ring could lap it, and it would wait for the wrong
    // phase.
    barrier_arrive_after_copies(ring.full());
  }

 private:
  static constexpr int kWarps = kRowThreads / 32;
  static constexpr int kReceivers = kRowCopy == RowCopy::kCpAsync ? 1 : receivers_of(kSharing);
  static constexpr int kCopyLines = lines_per_copy(kRowCopy, Pair::kLineBytes);
  static constexpr int kAdjacent = lines_per_test(kRowCopy, Pair::kLineBytes, kLines) / kCopyLines;
  // Each warp has this many in a panel.
  static constexpr int kCopies = ceil_div(kLines / mma_ctas_of(kSharing), kWarps * kReceivers * kCopyLines);
  static constexpr int kPieces = Pair::kLineBytes / 16;  // A line has this many.
  static constexpr int kStageRowBytes = Pair::kPanels * Pair::kLineBytes;
  static_assert(kCopies * kCopyLines <= 32 && kCopies % kAdjacent == 0);

  // Where a copy reads: this thread's bytes, four rows, or a box's first row.
  using Source = std::conditional_t<kRowCopy == RowCopy::kCpAsync, const std::byte*,
                                    std::conditional_t<kRowCopy == RowCopy::kGather4, int4, int>>;

  __device__ static int own_byte() { return lane() % kPieces * 16; }
  __device__ static int first_line(int warp, int copy) {
    const int turn = (copy / kAdjacent * kWarps + warp) * kReceivers + static_cast<int>(blockIdx.x % kReceivers);
    return (turn * kAdjacent + copy % kAdjacent) * kCopyLines;
  }

  template <class Ring>
  __device__ void copy_by_tma(const Ring& ring) const {
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      const int line = first_line(warp_, copy);
      if (first_line(warp_, copy - copy % kAdjacent) >= lines_) continue;
#pragma unroll
      for (int panel = 0; panel < Pair::kPanels; ++panel) {
        const uint32_t to = ring.b() + panel * Ring::Layout::kPanelBytes + line * Pair::kLineBytes;
        const int byte = byte_ + panel * Pair::kLineBytes;
        if constexpr (kRowCopy == RowCopy::kGather4) {
          copy_four_rows<kReceivers>(to, map_, byte, sources_[copy], ring.full());
        } else {
          copy_box<kReceivers>(to, map_, byte, sources_[copy], 0, ring.full());
        }
      }
    }
  }

  // Adjacent threads take one line. A warp's copies are whole periods of the swizzle apart.
  template <class Ring>
  __device__ void copy_by_threads(const Ring& ring) const {
    constexpr int kLinesApart = kWarps * kCopyLines;
    static_assert(kLinesApart % 8 == 0);
    constexpr int kCopiesPerTest = ceil_div(kCopies, 2);           // A thread has few predicates.
    constexpr bool kMayEnd = !Pair::kScaled || Pair::kChunks > 1;  // Rows of codes are whole chunks.
    const auto line = static_cast<int>(threadIdx.x % kRowThreads / kPieces);
    const uint32_t to = ring.b() + swizzled<Pair::kLineBytes>(line, own_byte());
#pragma unroll
    for (int panel = 0; panel < Pair::kPanels; ++panel) {
      const bool past_k = kMayEnd && byte_ + panel * Pair::kLineBytes + own_byte() >= params_.row_bytes;
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy) {
        copy_16_bytes(to + panel * Ring::Layout::kPanelBytes + copy * kLinesApart * Pair::kLineBytes,
                      sources_[copy] + static_cast<uint32_t>(byte_) + panel * Pair::kLineBytes,
                      line + copy / kCopiesPerTest * kCopiesPerTest * kLinesApart < lines_, past_k);
      }
    }
  }

  const PackedParams& params_;
  const TensorMap& map_;
  int warp_;
  int lines_;
  int byte_;  // The stage starts here in each row.
  Scales scales_;
  Source sources_[kCopies];
};

}  // namespace blockscale::blackwell
