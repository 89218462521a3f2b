// The matmul on tensor cores that have no block scales. One kernel rewrites both operands as tiles in the workspace,
// and the back end multiplies those.
//
// A tile is 128 lines of 128 bytes, already in the 128-byte swizzle, and a line of tiles lies end to end. So a back end
// copies a tile as one run of bytes. Padding is zeros. B's lines are permuted so that a thread's accumulators are runs
// of 8 adjacent columns of the output.
#pragma once

#include "kernels/cuda/matmul/batch.h"
#include "kernels/kernel.h"

namespace blockscale::cuda {

inline constexpr int kTileLines = 128;
inline constexpr int kTileLineBytes = 128;

// An operand, and where its tiles go: [matrix of a stack][line of tiles][k].
struct TiledOperand {
  InputMatrix matrix;
  DType values;  // As MatmulOperands::a_values.
  bool is_b;
  int32_t member_rows;  // Each matrix of a stack has this many.
  int32_t line_tiles;
  int32_t k_tiles;
  Strips strips;
  std::byte* tiles;
  int64_t end_tile;  // Tiles are numbered through the launch.
};

struct TilingParams {
  int64_t tiles;
  std::array<TiledOperand, 2 * MatmulBatch::kMostProducts> operands;
};

LaunchCode launch_expand(const TilingParams& params, const Device& device, void* stream);
LaunchCode launch_fold(const TilingParams& params, const Device& device, void* stream);

// Elements times their scales in BF16, which is exact within its range.
struct ExpandedTile {
  static constexpr int kK = kTileLineBytes / 2;
  static constexpr int kBytes = kTileLines * kTileLineBytes;
  static constexpr auto kLaunch = launch_expand;
};

// FP8 under one power of two for each line, which stands for four block scales. Those floats follow the codes, and are
// never permuted. In a tile of B they are all the same, or else all negated.
struct FoldedTile {
  static constexpr int kK = kTileLineBytes;
  static constexpr int kScalesOffset = kTileLines * kTileLineBytes;
  static constexpr int kBytes = kScalesOffset + kTileLines * sizeof(float);
  static constexpr auto kLaunch = launch_fold;
};

struct MatmulBackend {
  int tile_k;
  int tile_bytes;
  int task_side;  // A multiple of kTileLines.
  LaunchCode (*make_tiles)(const TilingParams&, const Device&, void* stream);
  LaunchCode (*multiply)(const MatmulBatch&, const Device&, void* stream);
};

template <class Tile>
constexpr MatmulBackend backend_of(int task_side, decltype(MatmulBackend::multiply) multiply) {
  return {Tile::kK, Tile::kBytes, task_side, Tile::kLaunch, multiply};
}

int64_t tiled_bytes(const MatmulBackend& backend, const Problem& problem);
LaunchCode tile_and_multiply(const MatmulBackend& backend, const Problem& problem, const Device& device,
                             const MatmulCall& call);

// Completes a back end's registry entry. None has an estimate, so the table's order decides.
template <const MatmulBackend& kBackend>
constexpr Kernel describe(Kernel kernel) {
  if (kernel.needs.formats.empty()) kernel.needs.formats = kAnyFormatAndFloat.formats;
  kernel.needs.dtypes = kAnyFloat.dtypes;
  kernel.workspace_bytes = [](const Problem& problem, const Device&) { return tiled_bytes(kBackend, problem); };
  kernel.matmul = [](const Problem& problem, const Device& device, const MatmulCall& call) {
    return tile_and_multiply(kBackend, problem, device, call);
  };
  return kernel;
}

}  // namespace blockscale::cuda
