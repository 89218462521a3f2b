// Writes the values of a product's odd rows (kernels/cuda/weights/odd_rows.h), after the kernel that wrote the others.
#pragma once

#include "kernels/cuda/moe/work.h"
#include "kernels/kernel.h"

namespace blockscale::cuda {

LaunchCode prepare_patch(DType dtype);

// `work` has one product, whose tiles have at most `tile_slots`. It also resets the tickets, for the next.
LaunchCode launch_patch(const GemmChain& work, int32_t tile_slots, const Problem& problem, const Device& device,
                        void* stream);

}  // namespace blockscale::cuda
