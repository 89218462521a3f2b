#pragma once

#include <optional>
#include <string>

namespace blockscale {

// How many CPUs' time this process's control groups allow it, rounded up; nothing if they set no limit. A container's
// limit is usually of this kind, and leaves all of the host's cores visible. Tests pass a `root` of their own.
std::optional<int> cpu_quota(const std::string& root = "");

}  // namespace blockscale
