// From a plan and an address to the tensor map that a kernel takes.
#pragma once

#include <array>
#include <cstdint>

#include "arch/device.h"
#include "arch/tma/plan.h"

namespace blockscale::tma {

// A CUtensorMap.
struct alignas(128) TensorMap {
  std::array<uint64_t, 16> words{};
};

TensorMap encode(const Plan& plan, const Device& device, const void* address);

// On Blackwell, drivers set a bit that lets a load of a small tensor fault. `encode` applies this to every map.
void clear_small_tensor_bit(const Plan& plan, TensorMap& map);

}  // namespace blockscale::tma
