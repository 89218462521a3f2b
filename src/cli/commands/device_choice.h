// --device auto|cpu|cuda[:I], and --arch.
#pragma once

#include <string_view>

#include "ops/moe.h"

namespace blockscale::cli {

bool is_device_flag(std::string_view flag);

// For any flag but auto.
Device named_device(std::string_view flag);

// Auto is the first GPU if it can run the problem, else the CPU.
Device choose_device(std::string_view flag, const Problem& problem);
Device choose_device(std::string_view flag, const MoeDesc& desc);

// As people type them: 120, 12.0, sm_120a, compute_120f, or native for the first GPU's. Anything else is a UsageError.
// The row is the one that this build serves such a chip by.
const Arch& arch_named(std::string_view text);

}  // namespace blockscale::cli
