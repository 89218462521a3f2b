// What a Blackwell kernel multiplies, and so what one stage of its ring holds. docs/internals/blackwell.md has the
// design.
//
// A line is a row of A or of B: 64 or 128 bytes of a stage, swizzled at that width. A task is 128 lines of A by up
// to 128 of B.
#pragma once

#include <algorithm>
#include <cstdint>

#include "formats/input_quant.h"
#include "kernels/cuda/moe/work.h"
#include "kernels/cuda/weights/band_layout.h"

namespace blockscale::blackwell {

inline constexpr int kTaskRows = 128;
inline constexpr int kScaledK = cuda::InputScales::kCodedK;
inline constexpr int kScaleTileBytes = 512;  // Four blocks of 128 lines.
inline constexpr int kStepBytes = 32;        // Of each line, for one MMA of any kind.

constexpr int scale_tiles_of(Format format) { return kScaledK / block_size(format) / 4; }

// Beside FP8, an FP4 operand is spread to a byte for each element as it is copied.
constexpr bool is_spread(Format format, Format other) { return is_fp4(format) && !is_fp4(other); }
constexpr int line_bytes_of(Format a, Format b) { return is_fp4(a) && is_fp4(b) ? kScaledK / 2 : kScaledK; }

// Both operands go to the tensor cores with their scales.
template <Format kOfA, Format kOfB>
struct Scaled {
  static constexpr bool kScaled = true;
  static constexpr Format kA = kOfA;
  static constexpr Format kB = kOfB;
  static constexpr int kStageK = kScaledK;
  static constexpr int kLineBytes = line_bytes_of(kA, kB);
  static constexpr int kABytes = kTaskRows * kLineBytes;
  static constexpr int kScaleTiles = scale_tiles_of(kA);
  static constexpr int kSteps = kLineBytes / kStepBytes;
  static_assert(block_size(kA) == block_size(kB));

  // Where a step's scales start: in which tile, and at which byte of a line's word.
  static constexpr int scale_tile(int step) { return step * kScaleTiles / kSteps; }
  static constexpr int scale_byte(int step) { return step * kScaleTiles * 4 / kSteps % 4; }
};

// A is a chunk of two bands of packed weights, which threads decode to B's 16-bit type.
template <Format kOfA, DType kOfB>
struct Decoded {
  static constexpr bool kScaled = false;
  static constexpr Format kA = kOfA;
  static constexpr DType kType = kOfB;
  static constexpr int kStageK = cuda::bands::kChunkK;
  static constexpr int kLineBytes = 2 * kStageK;
  static constexpr int kChunkBytes = cuda::bands::chunk_bytes(kA);
  static constexpr int kABytes = kTaskRows / cuda::bands::kBandRows * kChunkBytes;
  static constexpr int kScaleTiles = 0;
  static constexpr int kSteps = kLineBytes / kStepBytes;
};

// Where a byte of a line lies in a swizzled tile.
template <int kLineBytes>
constexpr uint32_t swizzled(uint32_t line, uint32_t byte) {
  const uint32_t offset = line * kLineBytes + byte;
  return offset ^ (offset >> 3 & (kLineBytes - 16));
}

// Where a line's four scales lie in a tile of them.
constexpr uint32_t scale_word_offset(uint32_t line) { return tiled_scale_offset(line % kTaskRows, 0, 4); }

// Shared memory holds every stage's B, then every A, the scales and the barriers, so that nothing is padded.
template <class Operands, int kLines, int64_t kSmemLimit, int kMostStages = 16>
struct RingLayout {
  static constexpr int kABytes = Operands::kABytes;
  static constexpr int kBBytes = kLines * Operands::kLineBytes;
  static constexpr int kScaleBytes = Operands::kScaleTiles * kScaleTileBytes;  // Of each operand.
  static constexpr int kStageBytes = kABytes + kBBytes + 2 * kScaleBytes;
  static constexpr int kBarrierBytes = 512;
  static constexpr int kStages = std::min<int64_t>((kSmemLimit - kBarrierBytes) / kStageBytes, kMostStages);
  static constexpr int kBytes = kStages * kStageBytes + kBarrierBytes;
  static_assert(kStages >= 2 && kBBytes % 1024 == 0);
};

}  // namespace blockscale::blackwell
