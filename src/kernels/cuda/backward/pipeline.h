// The backward passes through packed weights, around a back end's product with their transpose.
#pragma once

#include "kernels/backward_call.h"
#include "kernels/cuda/moe/work.h"

namespace blockscale::cuda {

// output[slot] = input[slot] * weights[group of slot]. It sums over the weights' rows, and takes no bias.
//
// NVFP4's even and odd rows have a global scale each. The product takes the larger for both, so where they differ the
// input must already be scaled to make up for that.
struct TransposedParams {
  Schedule schedule;
  GroupShape shape;
  const std::byte* weights;
  int64_t group_bytes;
  const std::byte* input;  // [slots, shape.rows]
  int64_t input_stride_bytes;
  std::byte* output;  // [slots, shape.k]
  int64_t output_stride_bytes;
  int32_t slots;
  int32_t most_tiles;
};

// Where a layout keeps a group's other terms.
struct TermOffsets {
  int64_t biases;
  int64_t global_scales = 0;  // Only NVFP4 has them: the even and the odd rows' multipliers, as doubles.
};

struct TransposedBackend {
  int32_t max_tile_slots;
  TermOffsets (*term_offsets)(const GroupShape&);
  // The kernel is chained, and lets the next one start only after its own wait.
  LaunchCode (*launch)(const TransposedParams&, const Device&, void* stream);
};

int64_t backward_workspace_bytes(const Problem& problem);
LaunchCode run_backward(const TransposedBackend& backend, const Packing& packing, const Problem& problem,
                        const Device& device, const GemmBackwardCall& call);
LaunchCode run_backward(const TransposedBackend& backend, const Packing& packing, const Problem& problem,
                        const Device& device, const MoeBackwardCall& call);

// Completes a back end's registry entry. None has an estimate, so the table's order decides.
template <const TransposedBackend& kBackend, const Packing& kPacking>
constexpr Kernel describe(Kernel kernel) {
  kernel.needs.alignment_bytes = 16;
  // Activations are quantized only on the way forward.
  for (const InputQuant input_quant : kInputQuants) kernel.needs.input_quant.insert(input_quant);
  kernel.packing = &kPacking;
  kernel.workspace_bytes = [](const Problem& problem, const Device&) { return backward_workspace_bytes(problem); };
  kernel.gemm_backward = [](const Problem& problem, const Device& device, const GemmBackwardCall& call) {
    return run_backward(kBackend, kPacking, problem, device, call);
  };
  kernel.moe_backward = [](const Problem& problem, const Device& device, const MoeBackwardCall& call) {
    return run_backward(kBackend, kPacking, problem, device, call);
  };
  return kernel;
}

}  // namespace blockscale::cuda
