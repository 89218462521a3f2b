#include "checkpoint/families.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <ranges>

namespace blockscale {
namespace {

constexpr std::array<std::string_view, 3> kLayerModules{"mlp.", "block_sparse_moe.", "feed_forward."};
// A multimodal model's other towers, and draft heads, have numbered layers too.
constexpr std::array<std::string_view, 4> kOtherTowers{"vision", "visual", "audio", "mtp"};

// 3 for "model.layers.3.mlp.", and 0 if no part is a number.
int64_t last_number(std::string_view prefix) {
  int64_t last = 0;
  for (size_t start = 0; start < prefix.size(); start = prefix.find('.', start) + 1) {
    int64_t number = 0;
    const auto [end, error] = std::from_chars(prefix.data() + start, prefix.data() + prefix.size(), number);
    if (error == std::errc() && *end == '.') last = number;
  }
  return last;
}

// Up to and including the layer's module. Empty if there is none, as in the state dict of one layer.
std::string_view prefix_of(std::string_view name) {
  for (size_t start = 0; start < name.size();) {
    for (const std::string_view module : kLayerModules) {
      if (name.substr(start).starts_with(module)) return name.substr(0, start + module.size());
    }
    start = std::min(name.find('.', start), name.size()) + 1;
  }
  return {};
}

bool starts_with_any(std::string_view name, std::span<const std::string_view> starts) {
  return std::ranges::any_of(starts, [&](std::string_view start) { return !start.empty() && name.starts_with(start); });
}

}  // namespace

std::vector<LayerName> find_layers(const Shards& shards) {
  std::map<std::string_view, bool> is_moe;
  for (const Tensor* tensor : shards.tensors()) {
    const std::string_view prefix = prefix_of(tensor->name);
    const std::string_view rest = std::string_view(tensor->name).substr(prefix.size());
    if (std::ranges::any_of(kFamilies, [&](const Family& family) { return starts_with_any(rest, family.markers); })) {
      is_moe[prefix] = true;
    } else if (std::ranges::any_of(kExpertNames,
                                   [&](const ExpertNames& names) { return starts_with_any(rest, names); })) {
      is_moe.emplace(prefix, false);
    }
  }

  std::vector<LayerName> layers;
  for (const auto& entry : is_moe) {
    const auto in_prefix = [&](std::string_view word) { return entry.first.find(word) != std::string_view::npos; };
    if (std::ranges::any_of(kOtherTowers, in_prefix)) continue;
    layers.push_back({last_number(entry.first), std::string(entry.first), entry.second});
  }
  std::ranges::stable_sort(layers, {}, &LayerName::number);
  return layers;
}

const Family& find_family(const Config& config, const Shards& shards, const LayerName& layer) {
  if (!layer.is_moe) return kDenseFamily;
  const std::optional<std::string> model_type = config.text("model_type");
  for (const Family& family : kFamilies) {
    const auto is_present = [&](std::string_view marker) {
      return !marker.empty() && !shards.starting_with(layer.prefix + std::string(marker)).empty();
    };
    if (model_type ? family.model_type == *model_type : std::ranges::any_of(family.markers, is_present)) return family;
  }
  config.refuse("model_type",
                fmt::format("the MoE families that can be read are {}",
                            fmt::join(kFamilies | std::views::transform(&Family::model_type), ", ")),
                Status::kUnsupported);
}

}  // namespace blockscale
