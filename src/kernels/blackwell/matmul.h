// The host's side of a Blackwell matmul: whatever TMA cannot read in place is first restaged in the workspace.
#pragma once

#include "kernels/blackwell/planner.h"
#include "kernels/cuda/common/tensor_maps.h"
#include "kernels/cuda/matmul/batch.h"

namespace blockscale::blackwell {

inline constexpr int kHeldLines = 128;  // Each CTA's stages hold this many lines of B.

// How a product's maps are to be read.
struct Reading {
  bool a_columnwise;
  bool b_columnwise;
  uint8_t raster_tasks;
};

// A product's tiles are its scales, and its k_tiles are chunks.
struct MatmulParams {
  std::array<std::array<tma::TensorMap, 2>, cuda::MatmulBatch::kMostProducts> maps;
  cuda::MatmulBatch batch;
  std::array<Reading, cuda::MatmulBatch::kMostProducts> readings;
};

using MatmulLauncher = LaunchCode (*)(const MatmulParams&, int64_t tasks, const Device&, void* stream);

inline const char* refuse_group_sizes(const Problem& problem, const Device& /*device*/) {
  return problem.split != Split::kNone ? "takes no group sizes" : nullptr;
}

// The shapes do not tell what will be restaged, so this has room for everything.
int64_t matmul_workspace_bytes(const Problem& problem, Format a_format);
LaunchCode run_matmul(const Tiling& tiling, MatmulLauncher launch, const Problem& problem, const Device& device,
                      const MatmulCall& call);

}  // namespace blockscale::blackwell
