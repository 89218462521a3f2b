#pragma once

#include <optional>
#include <ranges>
#include <string_view>

namespace blockscale {

// The inverse of name_of, among these values.
template <std::ranges::range Values>
std::optional<std::ranges::range_value_t<Values>> find_named(const Values& values, std::string_view name) {
  for (const auto value : values) {
    if (name_of(value) == name) return value;
  }
  return std::nullopt;
}

}  // namespace blockscale
