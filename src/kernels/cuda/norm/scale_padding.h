#pragma once

#include "kernels/kernel.h"
#include "kernels/norm_call.h"

namespace blockscale::cuda {

// Zeros the scales that only pad the call's outputs. Launches nothing if there are none.
LaunchCode zero_scale_padding(const NormCall& call, const Device& device);

}  // namespace blockscale::cuda
