#include "base/text.h"

#include <fmt/format.h>

#include <array>

namespace blockscale {

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (size_t end = text.find(separator); end != std::string_view::npos; end = text.find(separator)) {
    pieces.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  pieces.push_back(text);
  return pieces;
}

std::string regex_escaped(std::string_view text) {
  constexpr std::string_view kSpecial = R"(.^$*+?()[]{}|\)";
  std::string result;
  for (const char letter : text) {
    if (kSpecial.find(letter) != std::string_view::npos) result += '\\';
    result += letter;
  }
  return result;
}

std::string human_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.2f} {}", value, kUnits[unit]);
}

}  // namespace blockscale
