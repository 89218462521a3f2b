#include "checkpoint/model/module_names.h"

#include <algorithm>
#include <charconv>

namespace blockscale {
namespace {

// An empty `list` stands for any name.
std::optional<NumberedPart> first_number_in(std::string_view name, std::string_view list) {
  for (size_t start = 0, end = 0; start < name.size(); start = end + 1) {
    end = std::min(name.find('.', start), name.size());
    int64_t number = 0;
    const auto [stop, error] = std::from_chars(name.data() + start, name.data() + end, number);
    if (error != std::errc() || stop != name.data() + end || number < 0) continue;
    const std::string_view before = name.substr(0, std::max<size_t>(start, 1) - 1);
    if (list.empty() || own_name(before) == list) {
      return NumberedPart{before, number, name.substr(std::min(end + 1, name.size()))};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string_view> module_of(std::string_view tensor_name) {
  return own_name(tensor_name) == "weight" ? std::optional(parent_name(tensor_name)) : std::nullopt;
}

std::string_view own_name(std::string_view module) { return module.substr(module.rfind('.') + 1); }

std::string_view parent_name(std::string_view module) {
  const size_t dot = module.rfind('.');
  return module.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::optional<NumberedPart> layer_part(std::string_view name) { return first_number_in(name, ""); }

std::optional<NumberedPart> expert_part(std::string_view name) {
  const std::optional<NumberedPart> routed = first_number_in(name, "experts");
  return routed ? routed : first_number_in(name, "shared_experts");
}

}  // namespace blockscale
