#pragma once

#include <algorithm>

#include "arch/table.h"

namespace blockscale::sm80 {

// A portable kernel must fit every architecture of the table.
inline constexpr int64_t kLeastSmemPerBlock = std::ranges::min(kArchs, {}, &Arch::smem_per_block).smem_per_block;

}  // namespace blockscale::sm80
