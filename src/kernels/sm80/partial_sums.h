// The sums of a dense GEMM whose K is split among CTAs, on a GPU without clusters.
#pragma once

#include <vector_types.h>

#include "kernels/cuda/moe/work.h"
#include "kernels/kernel.h"

namespace blockscale::sm80 {

// [part][slot][four rows of the weights], before the header's multipliers and the biases.
struct PartialSums {
  float4* data = nullptr;
  int32_t parts = 1;
  int32_t slots = 0;
  int32_t first_quad = 0;  // The rows before it are not split.
  int32_t quads = 0;

  static PartialSums in(std::byte* scratch, const cuda::GemmParams& product, int32_t first_row, int32_t parts) {
    return {reinterpret_cast<float4*>(scratch), parts, product.input_count, first_row / 4,
            ceil_div(product.rows - first_row, 4)};
  }

  constexpr float4* at(int32_t part, int32_t slot, int32_t quad) const {
    return data + ((part * slots + slot) * quads + quad - first_quad);
  }
};

LaunchCode prepare_partial_sums();

// Adds the parts in a fixed order, and runs the product's epilogue.
LaunchCode launch_partial_sums(const PartialSums& sums, const cuda::GemmParams& product, bool lets_next_start_early,
                               const Device& device, void* stream);

}  // namespace blockscale::sm80
