// What a Blackwell kernel multiplies, and so what one stage of its ring holds. docs/internals/blackwell.md has the
// design.
//
// A chunk is the unit of K, and a stage holds one or two. A task's last stage may then be short of its second. A line
// is a row of A or of B: 64 or 128 bytes of a stage, swizzled at that width.
#pragma once

#include <algorithm>
#include <cstdint>

#include "formats/input_quant.h"
#include "kernels/cuda/moe/work.h"
#include "kernels/cuda/weights/band_layout.h"

namespace blockscale::blackwell {

inline constexpr int kTaskRows = 128;
inline constexpr int kScaledK = cuda::InputScales::kCodedK;
inline constexpr int kScaleTileLines = 128;
inline constexpr int kScaleTileBytes = 4 * kScaleTileLines;  // Each line has four blocks.
inline constexpr int kStepBytes = 32;                        // Of each line, for one MMA of any kind.
inline constexpr int kLongestLineBytes = 128;

constexpr int scale_tiles_of(Format format) { return kScaledK / block_size(format) / 4; }

// Beside FP8, an FP4 operand is spread to a byte for each element as it is copied.
constexpr bool is_spread(Format format, Format other) { return is_fp4(format) && !is_fp4(other); }
constexpr int chunk_line_bytes(Format a, Format b) { return is_fp4(a) && is_fp4(b) ? kScaledK / 2 : kScaledK; }

// How two CTAs with adjacent rows of A share their B.
enum class Sharing : uint8_t {
  kNone,       // A CTA works alone.
  kMulticast,  // Each loads half of B, for both.
  kPair        // Each holds half of B, and the first issues MMAs for both.
};

constexpr int ctas_of(Sharing sharing) { return sharing == Sharing::kNone ? 1 : 2; }
// The CTAs whose tensor cores one MMA uses.
constexpr int mma_ctas_of(Sharing sharing) { return sharing == Sharing::kPair ? 2 : 1; }
// The CTAs that one copy of B reaches. Each of them loads a slice.
constexpr int receivers_of(Sharing sharing) { return sharing == Sharing::kMulticast ? 2 : 1; }
// An MMA's N, for that many lines of B.
constexpr int mma_lines(Sharing sharing, int lines) { return round_up(lines, 16 * mma_ctas_of(sharing)); }

// Both operands go to the tensor cores with their scales. Two chunks lie side by side in B's lines.
template <Format kOfA, Format kOfB, int kDepth = 1>
struct Scaled {
  static constexpr bool kScaled = true;
  static constexpr Format kA = kOfA;
  static constexpr Format kB = kOfB;
  static constexpr int kChunks = kDepth;
  static constexpr int kChunkK = kScaledK;
  static constexpr int kChunkLineBytes = chunk_line_bytes(kA, kB);
  static constexpr int kLineBytes = kChunks * kChunkLineBytes;
  static constexpr int kPanels = 1;
  static constexpr int kChunkBytes = kTaskRows * kChunkLineBytes;
  static constexpr int kABytes = kChunks * kChunkBytes;
  static constexpr int kChunkScaleTiles = scale_tiles_of(kA);
  static constexpr int kChunkSteps = kChunkLineBytes / kStepBytes;
  static_assert(block_size(kA) == block_size(kB) && kLineBytes <= kLongestLineBytes);

  using Deepest = Scaled<kA, kB, kLongestLineBytes / kChunkLineBytes>;

  // Where a step's scales start: in which of its chunk's tiles, and at which byte of a line's word.
  static constexpr int scale_tile(int step) { return step * kChunkScaleTiles / kChunkSteps; }
  static constexpr int scale_byte(int step) { return step * kChunkScaleTiles * 4 / kChunkSteps % 4; }
};

// A is two bands of packed weights, which threads decode to B's 16-bit type. B has a panel of lines for each chunk.
template <Format kOfA, DType kOfB, int kDepth = 1>
struct Decoded {
  static constexpr bool kScaled = false;
  static constexpr Format kA = kOfA;
  static constexpr DType kType = kOfB;
  static constexpr int kChunks = kDepth;
  static constexpr int kChunkK = cuda::bands::kChunkK;
  static constexpr int kChunkLineBytes = 2 * kChunkK;
  static constexpr int kLineBytes = kChunkLineBytes;
  static constexpr int kPanels = kChunks;
  static constexpr int kChunkBytes = cuda::bands::chunk_bytes(kA);
  static constexpr int kBandBytes = kChunks * kChunkBytes;
  static constexpr int kABytes = kTaskRows / cuda::bands::kBandRows * kBandBytes;
  static constexpr int kChunkScaleTiles = 0;
  static constexpr int kChunkSteps = kChunkLineBytes / kStepBytes;

  using Deepest = Decoded<kA, kType, 2>;
};

// Where a byte of a line lies in a swizzled tile.
template <int kLineBytes>
constexpr uint32_t swizzled(uint32_t line, uint32_t byte) {
  const uint32_t offset = line * kLineBytes + byte;
  return offset ^ (offset >> 3 & (kLineBytes - 16));
}

// Where a line's four scales lie in a tile of them.
constexpr uint32_t scale_word_offset(uint32_t line) { return tiled_scale_offset(line % kScaleTileLines, 0, 4); }

// Shared memory holds every stage's B, then every A, the scales, the barriers, and each storing warpgroup's own room.
// So nothing is padded. B has as many tiles of scales as A for each 128 of its lines.
template <class Job, int64_t kSmemLimit, int kStorers, int kStageMultiple = 1>
struct RingLayout {
  using Pair = typename Job::Operands;
  static constexpr int kChunks = Pair::kChunks;
  static constexpr int kABytes = Pair::kABytes * Job::kRows / kTaskRows;
  static constexpr int kPanelBytes = Job::kLines / mma_ctas_of(Job::kSharing) * Pair::kLineBytes;
  static constexpr int kBBytes = Pair::kPanels * kPanelBytes;
  static constexpr int kAScaleBytes = kChunks * Pair::kChunkScaleTiles * kScaleTileBytes;
  static constexpr int kScaleBytes = (1 + ceil_div(Job::kLines, kScaleTileLines)) * kAScaleBytes;
  static constexpr int kStageBytes = kABytes + kBBytes + kScaleBytes;
  static constexpr int kBarrierBytes = 512;
  static constexpr int kRoomBytes = Job::Storer::kRoomBytes;
  static constexpr int kOtherBytes = kBarrierBytes + kStorers * kRoomBytes;
  static constexpr int kStages =
      std::min<int64_t>((kSmemLimit - kOtherBytes) / kStageBytes, 16) / kStageMultiple * kStageMultiple;
  static constexpr int kBytes = kStages * kStageBytes + kOtherBytes;
  static_assert(kStages >= 2 && kPanelBytes % 1024 == 0);
};

}  // namespace blockscale::blackwell
