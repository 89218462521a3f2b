// The host's side of a Blackwell matmul: whatever TMA cannot read in place is first restaged in the workspace.
#pragma once

#include "kernels/cuda/common/tensor_maps.h"
#include "kernels/cuda/matmul/batch.h"
#include "kernels/kernel.h"

namespace blockscale::blackwell {

// A product's tiles are its scales, and its k_tiles are stages.
struct MatmulParams {
  std::array<std::array<tma::TensorMap, 2>, cuda::MatmulBatch::kMostProducts> maps;
  cuda::MatmulBatch batch;
};

struct MatmulBackEnd {
  int cluster_ctas;
  LaunchCode (*launch)(const MatmulParams&, int64_t tasks, const Device&, void* stream);
};

inline const char* refuse_group_sizes(const Problem& problem, const Device& /*device*/) {
  return problem.split != Split::kNone ? "takes no group sizes" : nullptr;
}

// The shapes do not tell what will be restaged, so this has room for everything.
int64_t matmul_workspace_bytes(const Problem& problem, Format a_format);
LaunchCode run_matmul(const MatmulBackEnd& back_end, const Problem& problem, const Device& device,
                      const MatmulCall& call);

}  // namespace blockscale::blackwell
