// --device auto|cpu|cuda[:I]
#pragma once

#include <string_view>

#include "ops/moe.h"

namespace blockscale::cli {

bool is_device_flag(std::string_view flag);

// Auto is the first GPU if it can run the layer, else the CPU.
Device choose_device(std::string_view flag, const MoeDesc& desc);

}  // namespace blockscale::cli
