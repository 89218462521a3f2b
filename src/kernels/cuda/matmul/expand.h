// The matmul on tensor cores that have no block scales: both operands are first expanded to BF16 in the workspace.
//
// An element times its scale is exact within BF16's range. An operand becomes tiles of 128 lines by 64 k, a line of
// tiles end to end, each already in the 128-byte swizzle, so a back end copies a tile as one run of bytes. Padding
// is zeros. B's lines are permuted so that a thread's accumulators are runs of 8 adjacent columns of the output.
#pragma once

#include "kernels/cuda/matmul/batch.h"
#include "kernels/kernel.h"

namespace blockscale::cuda {

inline constexpr int kTileLines = 128;
inline constexpr int kTileK = 64;
inline constexpr int kTileBytes = kTileLines * kTileK * 2;

struct MatmulBackend {
  int task_side;  // A multiple of kTileLines, to which both operands are padded.
  LaunchCode (*launch)(const MatmulBatch&, const Device&, void* stream);
};

int64_t expanded_bytes(const MatmulBackend& backend, const Problem& problem);
LaunchCode expand_and_multiply(const MatmulBackend& backend, const Problem& problem, const Device& device,
                               const MatmulCall& call);

// The registry entry of a back end. None has an estimate, so the table's order decides.
template <const MatmulBackend& kBackend>
constexpr Kernel describe(std::string_view name, EnumSet<Feature> features, int64_t smem_bytes,
                          LaunchCode (*prepare)(const Problem&)) {
  return {.name = name,
          .needs = {kAnyFormatAndFloat.formats, kAnyFloat.dtypes, features, smem_bytes},
          .workspace_bytes = [](const Problem& problem, const Device&) { return expanded_bytes(kBackend, problem); },
          .prepare = prepare,
          .matmul = [](const Problem& problem, const Device& device,
                       const MatmulCall& call) { return expand_and_multiply(kBackend, problem, device, call); }};
}

}  // namespace blockscale::cuda
