// What this build holds, and what is known of each architecture.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/ranking.h"

namespace blockscale {

// "cpu" and nvcc's targets.
std::vector<std::string> built_targets();
bool is_built(const Arch& arch);

// Names the device, what the build holds, and the option that fixes it. Empty if there is code for the device.
std::string why_no_code(const Device& device);

// Those of this build that are for the device and need a first-use test.
std::vector<const Kernel*> first_use_kernels(const Device& device);

// That of the device's own MMAs for the problem. Null if it has none, or if no kernel that uses them is trusted yet.
const MmaProbe* probe_for(const Problem& problem, const Device& device);

// Whether a GPU kernel serves several generations, and so uses none's own tensor instructions.
bool is_portable(const Kernel& kernel);

// The time by which a kernel competes. A fallback, which is ranked by its tier, has none.
std::optional<double> competing_us(const Estimate& estimate);
// The same, but only where the cost models were fitted to measurements. Elsewhere they only order the kernels.
std::optional<double> quotable_us(const Estimate& estimate, const Device& device);

std::string_view label(Evidence evidence);

}  // namespace blockscale
