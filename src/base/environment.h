#pragma once

#include <cstdlib>
#include <string_view>

namespace blockscale {

// Empty if the variable is not set.
inline std::string_view setting(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

inline bool is_switched_on(const char* name) { return setting(name) == "1"; }

}  // namespace blockscale
