// Checks an expert's activation, and works out what the kernels need of it.
#pragma once

#include "formats/activation.h"

namespace blockscale {

void check_activation(const ExpertActivation& activation, bool has_bias);

KernelActivation for_kernels(const ExpertActivation& activation);

}  // namespace blockscale
