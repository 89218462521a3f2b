// What a job keeps in tensor memory, and the MMAs of one of its stages.
#pragma once

#include "kernels/blackwell/ring.cuh"
#include "kernels/sm100/descriptors.h"
#include "kernels/sm100/ptx.cuh"

namespace blockscale::sm100 {

using namespace blackwell;

// Two tasks' accumulators come first, and then either one stage's scales or some stages' decoded weights.
template <class Job>
class TensorMemory {
  using Pair = typename Job::Operands;

  static constexpr int kGroup = mma_ctas_of(Job::kSharing);
  static constexpr int kScaleColumns = 64;
  static constexpr int kChunkColumns = Pair::kChunkK / 2;

 public:
  static constexpr int kColumns = 512;
  // Two accumulators of 256 would leave none for the scales. So the even tasks' last columns are also the odd ones'
  // first.
  static constexpr int kSharedColumns = std::max(2 * Job::kLines + kScaleColumns - kColumns, 0);
  static constexpr int kAccColumns = 2 * Job::kLines - kSharedColumns;
  static constexpr int kWeightSlots = (kColumns - kAccColumns) / (Pair::kChunks * kChunkColumns);

  __device__ explicit TensorMemory(uint32_t address) : address_(address) {}

  __device__ uint32_t acc(uint32_t task) const { return address_ + task % 2 * (Job::kLines - kSharedColumns); }
  __device__ uint32_t weights(uint32_t slot, int chunk) const {
    return address_ + kAccColumns + (slot * Pair::kChunks + chunk) * kChunkColumns;
  }

  // The copies and the MMAs run in the order of their issue, so every stage's scales take the same columns. A stage's
  // descriptors are stage 0's, moved, which takes one instruction each.
  template <class Ring>
  __device__ __forceinline__ void multiply_scaled(const Ring& ring, uint32_t acc, const MmaShape& shape, bool whole,
                                                  bool adds) const {
    using Layout = typename Ring::Layout;
    constexpr int kALineBytes = Job::Loader::kLineBytes;
    constexpr int kTiles = Pair::kChunks * Pair::kChunkScaleTiles;
    constexpr int kLineTiles = ceil_div(Job::kLines, kScaleTileLines);
    static_assert(4 * kTiles * (1 + kLineTiles) <= kScaleColumns);
    const auto descriptor = [&](bool columnwise, uint32_t first, int line_bytes, uint32_t stage_bytes) {
      return moved(columnwise ? columns_descriptor(first) : lines_descriptor(first, line_bytes), stage_bytes,
                   ring.stage());
    };
    const uint64_t a = descriptor(shape.a_columnwise, ring.a(0), kALineBytes, Layout::kABytes);
    const uint64_t b = descriptor(shape.b_columnwise, ring.b(0), Pair::kLineBytes, Layout::kBBytes);
    const uint64_t scales = moved(scales_descriptor(ring.a_scales(0)), Layout::kScaleBytes, ring.stage());
    const uint32_t a_scales = address_ + kAccColumns;
    const uint32_t b_scales = a_scales + 4 * kTiles;
#pragma unroll
    for (int chunk = 0; chunk < Pair::kChunks; ++chunk) {
      if (chunk > 0 && !whole) break;
      const int first_tile = chunk * Pair::kChunkScaleTiles;
#pragma unroll
      for (int tile = first_tile; tile < first_tile + Pair::kChunkScaleTiles; ++tile) {
        copy_scales<kGroup>(a_scales + 4 * tile, moved(scales, kScaleTileBytes, tile));
#pragma unroll
        for (int part = 0; part < kLineTiles; ++part) {
          copy_scales<kGroup>(b_scales + 4 * (tile * kLineTiles + part),
                              moved(scales, kScaleTileBytes, (1 + part) * kTiles + tile));
        }
      }
      // Chunks lie side by side in a line that has room for both, and else in tiles of their own.
      const uint64_t own_a =
          moved(a, kALineBytes == Pair::kLineBytes ? Pair::kChunkLineBytes : Pair::kChunkBytes, chunk);
      const uint64_t own_b = moved(b, Pair::kChunkLineBytes, chunk);
#pragma unroll
      for (int step = 0; step < Pair::kChunkSteps; ++step) {
        const int tile = first_tile + Pair::scale_tile(step);
        scaled_mma<Pair::kA, Pair::kB, kGroup>(
            acc, moved(own_a, shape.a_columnwise ? kColumnsStepBytes : kStepBytes, step),
            moved(own_b, shape.b_columnwise ? kColumnsStepBytes : kStepBytes, step),
            scaled_instruction(Pair::kA, Pair::kB, shape, Pair::scale_byte(step)), a_scales + 4 * tile,
            b_scales + 4 * tile * kLineTiles, adds || chunk + step > 0);
      }
    }
  }

  template <class Ring>
  __device__ __forceinline__ void multiply_decoded(const Ring& ring, uint32_t slot, uint32_t acc, const MmaShape& shape,
                                                   bool whole, bool adds) const {
    using Layout = typename Ring::Layout;
    const uint64_t b = moved(lines_descriptor(ring.b(0), Pair::kLineBytes), Layout::kBBytes, ring.stage());
#pragma unroll
    for (int chunk = 0; chunk < Pair::kChunks; ++chunk) {
      if (chunk > 0 && !whole) break;
#pragma unroll
      for (int step = 0; step < Pair::kChunkSteps; ++step) {
        plain_mma<kGroup>(acc, weights(slot, chunk) + step * kStepBytes / 4,
                          moved(b, chunk * Layout::kPanelBytes + step * kStepBytes, 1),
                          plain_instruction(Pair::kType, shape), adds || chunk + step > 0);
      }
    }
  }

 private:
  uint32_t address_;
};

}  // namespace blockscale::sm100
