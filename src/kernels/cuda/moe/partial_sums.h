// The sums of a dense GEMM whose K is split among CTAs that share no cluster.
#pragma once

#include <vector_types.h>

#include <algorithm>

#include "kernels/cuda/moe/work.h"
#include "kernels/kernel.h"

namespace blockscale::cuda {

inline constexpr int kMostParts = 16;
inline constexpr int64_t kMostPartialBytes = 16 << 20;

// Of one part, for the rows from `first_row` on.
constexpr int64_t part_bytes(const Problem& problem, int64_t first_row = 0) {
  return problem.m * round_up(problem.n - first_row, 4) * int64_t{sizeof(float)};
}

// Enough for any split that keeps to those two limits.
constexpr int64_t partial_sums_bytes(const Problem& problem) {
  return std::min(kMostParts * part_bytes(problem), int64_t{kMostPartialBytes});
}

// [part][slot][four rows of the weights], before the header's multipliers and the biases.
struct PartialSums {
  float4* data = nullptr;
  int32_t parts = 1;
  int32_t slots = 0;
  int32_t first_quad = 0;  // The rows before it are not split.
  int32_t quads = 0;

  static PartialSums in(std::byte* scratch, const GemmParams& product, int32_t first_row, int32_t parts) {
    return {reinterpret_cast<float4*>(scratch), parts, product.input_count, first_row / 4,
            ceil_div(product.rows - first_row, 4)};
  }

  constexpr float4* at(int32_t part, int32_t slot, int32_t quad) const {
    return data + ((part * slots + slot) * quads + quad - first_quad);
  }
};

LaunchCode prepare_partial_sums();

// Adds the parts in a fixed order, and runs the product's epilogue.
LaunchCode launch_partial_sums(const PartialSums& sums, const GemmParams& product, bool lets_next_start_early,
                               const Device& device, void* stream);

}  // namespace blockscale::cuda
