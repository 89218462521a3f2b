#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace blockscale {

// Empty pieces are kept.
std::vector<std::string_view> split(std::string_view text, char separator);

// A regular expression that matches this text alone.
std::string regex_escaped(std::string_view text);

// "812 B", "1.50 MiB"
std::string human_bytes(int64_t bytes);

}  // namespace blockscale
