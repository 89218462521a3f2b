// From a plan and an address to the tensor map that a kernel takes.
#pragma once

#include "arch/device.h"
#include "arch/tma/plan.h"
#include "arch/tma/tensor_map.h"

namespace blockscale::tma {

TensorMap encode(const Plan& plan, const Device& device, const void* address);

// On Blackwell, drivers set a bit that lets a load of a small tensor fault. `encode` applies this to every map.
void clear_small_tensor_bit(const Plan& plan, TensorMap& map);

}  // namespace blockscale::tma
