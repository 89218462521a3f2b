// The matmul on tensor cores that have no block scales: both operands are first expanded to BF16 in the workspace.
//
// An element times its scale is exact within BF16's range. An operand becomes tiles of 128 lines by 64 k, a line of
// tiles end to end, each already in the 128-byte swizzle, so a back end copies a tile as one run of bytes. Padding
// is zeros. B's lines are permuted so that a thread's accumulators are runs of 8 adjacent columns of the output.
#pragma once

#include <array>

#include "kernels/kernel.h"
#include "kernels/matmul_call.h"

namespace blockscale::cuda {

inline constexpr int kTileLines = 128;
inline constexpr int kTileK = 64;
inline constexpr int kTileBytes = kTileLines * kTileK * 2;

struct ExpandedProduct {
  const std::byte* a_tiles;
  const std::byte* b_tiles;
  int32_t m;
  int32_t n;
  int32_t k_tiles;  // At least 1.
  float alpha;
  float beta;
  std::array<bool, 2> global_scales_divide;
  std::array<const float*, 2> global_scales;
  const void* c;
  int64_t c_stride;
  const float* bias;
  void* output;
  int64_t output_stride;
  int64_t end_task;  // A task is a square of the output. They are numbered through the batch.
};

// As many products as a kernel's parameters hold.
struct ExpandedBatch {
  static constexpr int kMostProducts = 16;

  DType dtype;
  int64_t tasks;
  std::array<ExpandedProduct, kMostProducts> products;
};

struct TileMultiplier {
  int task_side;  // A multiple of kTileLines, to which both operands are padded.
  LaunchCode (*launch)(const ExpandedBatch&, const Device&, void* stream);
};

int64_t expanded_bytes(const TileMultiplier& multiplier, const Problem& problem);
LaunchCode expand_and_multiply(const TileMultiplier& multiplier, const Problem& problem, const Device& device,
                               const MatmulCall& call);

// The registry entry of a multiplier. None has an estimate, so the table's order decides.
template <const TileMultiplier& kMultiplier>
constexpr Kernel describe(std::string_view name, EnumSet<Feature> features, int64_t smem_bytes,
                          LaunchCode (*prepare)()) {
  return {.name = name,
          .needs = {kAnyFormatAndFloat.formats, kAnyFloat.dtypes, features, smem_bytes},
          .workspace_bytes = [](const Problem& problem, const Device&) { return expanded_bytes(kMultiplier, problem); },
          .prepare = prepare,
          .matmul = [](const Problem& problem, const Device& device,
                       const MatmulCall& call) { return expand_and_multiply(kMultiplier, problem, device, call); }};
}

}  // namespace blockscale::cuda
