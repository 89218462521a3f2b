// Which of this build's code a GPU runs: the machine code of its own target, or else the portable kernels' PTX.
#pragma once

#include <string>
#include <string_view>

#include "arch/table.h"

namespace blockscale {

// The PTX of target 80, which the driver compiles for any GPU from Ampere on.
inline constexpr std::string_view kPtxTarget = "ptx";

inline bool runs_ptx(const Arch& arch) { return arch.target == kPtxTarget; }

// This build's GPU targets, between spaces.
std::string_view gpu_targets();
bool has_target(std::string_view targets, std::string_view target);

// The row of the table that a chip is most like. Null for a chip older than every row.
const Arch* similar_arch(int sm);

// The row of the table whose machine code a chip loads. Null if there is none, as for Jetson Orin.
const Arch* native_arch(int sm);

// What a chip is to a build with these targets. That is its native row, unless it must run PTX: then it is a row with
// that target and only the features that the PTX uses. The build may lack the row's target. Null for a chip that is
// too old.
const Arch* serving_arch(int sm, std::string_view targets = gpu_targets());

// Why a row that runs PTX has no machine code, with the remedy if there is one. Empty for any other row.
std::string why_ptx(const Arch& arch);

}  // namespace blockscale
