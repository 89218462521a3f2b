// The list of modules that a config declares as not quantized.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "checkpoint/model/module_rules.h"

namespace blockscale {

// Each loader matches the list against its own names for the modules, which need not be those on disk. So beside the
// names that we know, the list has patterns that survive a renaming and match no quantized module. It is sorted.
std::vector<std::string> ignore_list(const Config& config, std::span<const Module> modules, Dialect dialect);

}  // namespace blockscale
