// What this build holds, and what is known of each architecture.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/kernel.h"

namespace blockscale {

// "cpu" and nvcc's targets.
std::vector<std::string> built_targets();
bool is_built(const Arch& arch);

// Names the device, what the build holds, and the option that fixes it. Empty if there is code for the device.
std::string why_no_code(const Device& device);

// Those of this build that are for the device and need a first-use test.
std::vector<const Kernel*> first_use_kernels(const Device& device);

// Whether a GPU kernel serves several generations, and so uses none's own tensor instructions.
bool is_portable(const Kernel& kernel);

// False without a cost model, and for a fallback, which gives the largest number or infinity so as to come last.
bool is_modelled(double estimate);
// Cost models are fitted to measurements. For a GPU that nothing was measured on, they only order the kernels.
std::optional<double> as_time_us(double estimate, const Device& device);

std::string_view label(Evidence evidence);

}  // namespace blockscale
