// One warp's MMAs over a task's stages. It has 32 lines of A and kLines of B.
#pragma once

#include "kernels/blackwell/ring.cuh"
#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/weights/band_decode.cuh"
#include "kernels/sm120/ptx.cuh"

namespace blockscale::sm120 {

using namespace blackwell;

// The same value. ptxas would otherwise work it out again from a special register, just where a load waits for it.
__device__ __forceinline__ uint32_t kept(uint32_t offset) { return __shfl_sync(~0U, offset, lane()); }

// Loads a step of 16 lines from a stage's tile. As A they are one MMA's fragment, and as B two.
template <bool kOfB, int kLineBytes, bool kSpread = false>
class RowwiseTile {
 public:
  __device__ explicit RowwiseTile(int first_line)
      : own_(kept(kOfB ? swizzled<kLineBytes>(first_line + lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 * 16)
                       : swizzled<kLineBytes>(first_line + lane() % 16, lane() / 16 * 16))) {}

  // The MMA wants a spread code in bits 2 to 5.
  __device__ __forceinline__ uint4 load(uint32_t tile, int line, int step) const {
    const uint32_t from = tile + (own_ ^ step * kStepBytes) + line * kLineBytes;
    if constexpr (kSpread) {
      const uint4 codes = load_spread_matrices(from);
      return {codes.x << 2, codes.y << 2, codes.z << 2, codes.w << 2};
    } else {
      return load_matrices(from);
    }
  }

 private:
  uint32_t own_;
};

// The same from a tile that has kWidth lines' codes for each k.
template <bool kOfB, int kWidth>
class ColumnwiseTile {
 public:
  __device__ explicit ColumnwiseTile(int first_line) : own_(kept(swizzled<kWidth>(lane(), first_line))) {}

  __device__ __forceinline__ uint4 load(uint32_t tile, int line, int step) const {
    const uint4 codes = load_transposed_bytes(tile + (own_ ^ line) + step * kStepBytes * kWidth);
    return kOfB ? uint4{codes.x, codes.z, codes.y, codes.w} : codes;
  }

 private:
  uint32_t own_;
};

// A stage that this thread has read. It is released beyond the loop's back edge, where its MMAs have been issued, and
// so its loads have landed. Any sooner the refill could overtake them, and a proxy fence would idle the tensor core.
class ReadStage {
 public:
  ReadStage() = default;
  template <class Ring>
  __device__ explicit ReadStage(const Ring& ring) : empty_(ring.empty()) {}

  __device__ void release() const { barrier_arrive(empty_, empty_ != 0); }

 private:
  uint32_t empty_ = 0;
};

// Calls multiply() on each of a task's stages.
template <class Ring, class Multiply>
__device__ __forceinline__ void read_stages(Ring& ring, int chunks, Multiply multiply) {
  ReadStage last;
  ring.walk(chunks, [&](bool) {
    last.release();
    ring.wait_until_full();
    multiply();
    last = ReadStage(ring);
  });
  last.release();
}

// Block-scaled MMAs. A unit is the four MMAs of 16 lines of B in one step.
template <class Job, int kLines, bool kAColumnwise, bool kBColumnwise>
class ScaledProduct {
  using Pair = typename Job::Operands;
  static_assert(Pair::kChunks == 1);

 public:
  // `row` and `line` are the warp's first within the task, and `task_row` is the task's first in the matrix.
  __device__ ScaledProduct(int row, int line, int task_row)
      : a_(row),
        b_(line),
        a_scales_(
            kept(scale_word_offset((Job::kRows < kScaleTileLines ? task_row : 0) + row + lane() / 4 + lane() % 4 * 8))),
        b_scales_(kept(scale_word_offset(line + lane() / 4 + lane() % 4 * 8))) {}

  // Only the lines that the task has.
  template <class Ring>
  __device__ __forceinline__ void multiply_some(Ring& ring, int chunks, int lines, Accumulators<kLines>& acc) const {
    read_stages(ring, chunks, [&] {
      const Scales scales = load_scales(ring, ring.stage());
#pragma unroll
      for (int step = 0; step < Pair::kChunkSteps; ++step) {
        const Rows a = load_a(ring.a(), step);
#pragma unroll
        for (int unit = step * kStepUnits; unit < (step + 1) * kStepUnits; ++unit) {
          if (unit % kStepUnits * 16 >= lines) break;
          multiply(unit, a, load_b(ring.b(), unit), scales, acc);
        }
      }
    });
  }

  // In ping-pong no other warp of this scheduler multiplies meanwhile. So loads run kAhead units before their MMAs,
  // also across stages, and the last units of a stage cover the test of the next one's barrier and its first loads.
  template <class Ring>
  __device__ __forceinline__ void multiply_all(Ring& ring, int chunks, Accumulators<kLines>& acc) const {
    ring.wait_until_full();
    Head head = load_head(ring, ring.stage());
    ReadStage last;
#pragma unroll 1
    for (int left = chunks; left > 0; --left) {
      last.release();
      const Scales scales = head.scales;
      Rows a[Pair::kChunkSteps]{head.a};
      uint4 b[kUnits];
#pragma unroll
      for (int unit = 0; unit < kAhead; ++unit) b[unit] = head.b[unit];
      const auto multiply_unit = [&](int unit) { multiply(unit, a[unit / kStepUnits], b[unit], scales, acc); };
#pragma unroll
      for (int unit = kAhead; unit < kUnits; ++unit) {
        if (unit % kStepUnits == 0) a[unit / kStepUnits] = load_a(ring.a(), unit / kStepUnits);
        b[unit] = load_b(ring.b(), unit);
        multiply_unit(unit - kAhead);
      }
      const Ring own = ring;
      ring.advance();
      const bool must_wait = !barrier_has_passed(ring.full(), ring.parity()) && left > 1;
      multiply_unit(kUnits - kAhead);
      if (must_wait) ring.wait_until_full();
      // The last stage loads its own head again, since a branch would keep these loads from lying among the MMAs.
      head = load_head(ring, left > 1 ? ring.stage() : own.stage());
#pragma unroll
      for (int unit = kUnits - kAhead + 1; unit < kUnits; ++unit) multiply_unit(unit);
      last = ReadStage(own);
    }
    last.release();
  }

 private:
  static constexpr int kStepUnits = kLines / 16;
  static constexpr int kUnits = Pair::kChunkSteps * kStepUnits;
  static constexpr int kAhead = 3;
  static_assert(kAhead < kStepUnits);

  struct Rows {
    uint4 halves[2];
  };
  // Thread t of quad g holds the scales of line 8t + g of each 32, so one load serves all of the stage's MMAs.
  struct Scales {
    uint32_t a[Pair::kChunkScaleTiles];
    uint32_t b[Pair::kChunkScaleTiles][kLines / 32];
  };
  // What a stage's first units need.
  struct Head {
    Scales scales;
    Rows a;
    uint4 b[kAhead];
  };

  template <class Ring>
  __device__ __forceinline__ Scales load_scales(const Ring& ring, uint32_t stage) const {
    Scales scales;
#pragma unroll
    for (int tile = 0; tile < Pair::kChunkScaleTiles; ++tile) {
      load_shared<1>(&scales.a[tile], ring.a_scales(stage) + tile * kScaleTileBytes + a_scales_);
      load_shared<kLines / 32>(scales.b[tile],
                               ring.a_scales(stage) + Ring::Layout::kAScaleBytes + tile * kScaleTileBytes + b_scales_);
    }
    return scales;
  }

  __device__ __forceinline__ Rows load_a(uint32_t tile, int step) const {
    return {{a_.load(tile, 0, step), a_.load(tile, 16, step)}};
  }

  __device__ __forceinline__ uint4 load_b(uint32_t tile, int unit) const {
    return b_.load(tile, unit % kStepUnits * 16, unit / kStepUnits);
  }

  template <class Ring>
  __device__ __forceinline__ Head load_head(const Ring& ring, uint32_t stage) const {
    Head head{load_scales(ring, stage), load_a(ring.a(stage), 0)};
#pragma unroll
    for (int unit = 0; unit < kAhead; ++unit) head.b[unit] = load_b(ring.b(stage), unit);
    return head;
  }

  __device__ __forceinline__ static void multiply(int unit, const Rows& a, uint4 b, const Scales& scales,
                                                  Accumulators<kLines>& acc) {
    const int tile = Pair::scale_tile(unit / kStepUnits);
    const auto byte = static_cast<uint16_t>(Pair::scale_byte(unit / kStepUnits));
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const auto half = static_cast<uint16_t>(index / 2);
      const int j = unit % kStepUnits * 2 + index % 2;
      scaled_mma<Pair::kA, Pair::kB>(acc[half][j], a.halves[half], index % 2 == 0 ? uint2{b.x, b.y} : uint2{b.z, b.w},
                                     {scales.a[tile], byte, half},
                                     {scales.b[tile][j / 4], byte, static_cast<uint16_t>(j % 4)});
    }
  }

  std::conditional_t<kAColumnwise, ColumnwiseTile<false, Job::kRows>,
                     RowwiseTile<false, Pair::kLineBytes, is_spread(Pair::kA, Pair::kB)>>
      a_;
  std::conditional_t<kBColumnwise, ColumnwiseTile<true, Job::kLines>,
                     RowwiseTile<true, Pair::kLineBytes, is_spread(Pair::kB, Pair::kA)>>
      b_;
  uint32_t a_scales_;  // These are this thread's offsets within a tile.
  uint32_t b_scales_;
};

// 16-bit MMAs on weights that the warp decodes.
template <class Job, int kLines>
class DecodedProduct {
  using Pair = typename Job::Operands;
  static_assert(Pair::kChunks == 1);

 public:
  __device__ DecodedProduct(int row, int line) : row_(row), b_(line) {}

  template <class Ring>
  __device__ __forceinline__ void multiply_some(Ring& ring, int chunks, int lines, Accumulators<kLines>& acc) const {
    using cuda::bands::kBandRows;
    read_stages(ring, chunks, [&] {
      cuda::bands::PackedChunk<Pair::kA, Pair::kType, 2> chunk;
      chunk.load(ring.a() + row_ / kBandRows * Pair::kChunkBytes, row_ % kBandRows / 2 + lane() / 4 * 2);
#pragma unroll
      for (int step = 0; step < Pair::kChunkSteps; ++step) {
        Fragment a[2];
        chunk.decode(0, step, a[0]);
        chunk.decode(1, step, a[1]);
#pragma unroll
        for (int j = 0; j < kLines / 8; j += 2) {
          if (8 * j >= lines) break;
          const uint4 b = b_.load(ring.b(), 8 * j, step);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            cuda::mma_16x8x16<Pair::kType>(acc[half][j], a[half], uint2{b.x, b.y});
            cuda::mma_16x8x16<Pair::kType>(acc[half][j + 1], a[half], uint2{b.z, b.w});
          }
        }
      }
    });
  }

  // With a constant count, no branch keeps the loads from running ahead.
  template <class Ring>
  __device__ __forceinline__ void multiply_all(Ring& ring, int chunks, Accumulators<kLines>& acc) const {
    multiply_some(ring, chunks, kLines, acc);
  }

 private:
  int row_;
  RowwiseTile<true, Pair::kLineBytes> b_;
};

}  // namespace blockscale::sm120
