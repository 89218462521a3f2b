#include "checkpoint/model/layer_names.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "checkpoint/model/module_rules.h"
#include "checkpoint/model/weight.h"

namespace blockscale {
namespace {

constexpr std::array<std::string_view, 6> kLayerModules{"mlp.",  "block_sparse_moe.", "feed_forward.", "ffn.", "moe.",
                                                        "mixer."};

constexpr StackLayout kOriginalGptOssStacks{.gate_up = "mlp1_weight", .down = "mlp2_weight", .interleaves = true};

// 3 for "model.layers.3.mlp.", and 0 if no part is a number.
int64_t last_number(std::string_view prefix) {
  int64_t last = 0;
  prefix = prefix.substr(0, prefix.rfind('.') + 1);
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
  // Gemma 4's experts lie directly in the decoder layer.
  const size_t experts = name.find(".experts.");
  return name.substr(0, experts == std::string_view::npos ? 0 : experts + 1);
}

bool starts_with_any(std::string_view name, std::span<const std::string_view> starts) {
  return std::ranges::any_of(starts, [&](std::string_view start) { return !start.empty() && name.starts_with(start); });
}

// An MLP without a gate is no layer of ours.
void note_gguf_layer(std::string_view name, std::map<std::string_view, bool>& is_moe) {
  const size_t module = name.find(gguf_names::kLayer);
  if (!name.starts_with("blk.") || module == std::string_view::npos) return;
  const std::string_view prefix = name.substr(0, module + gguf_names::kLayer.size());
  const std::string_view part = name.substr(prefix.size(), name.rfind('.') - prefix.size());
  if (part.ends_with("_exps") || part == gguf_names::kRouter) {
    is_moe[prefix] = true;
  } else if (part == gguf_names::kDense[0]) {
    is_moe.emplace(prefix, false);
  }
}

}  // namespace

std::string bias_name(std::string_view weight) {
  constexpr std::string_view kWeight = "weight";
  if (!weight.ends_with(kWeight)) return std::string(weight) + "_bias";
  return std::string(weight.substr(0, weight.size() - kWeight.size())) + "bias";
}

const StackLayout* find_stacks(const Shards& shards, const LayerName& layer, const Family& family) {
  const auto is_present = [&](std::string_view name) {
    return !name.empty() && has_weight(shards, layer.prefix + std::string(name));
  };
  if (shards.is_gguf())
    return is_present(gguf_names::kFusedStacks.gate_up) ? &gguf_names::kFusedStacks : &gguf_names::kStacks;
  for (const StackLayout* layout :
       {family.stacks, &stacks_in_memory(family, false), &kOriginalGptOssStacks, &kGraniteStacks}) {
    if (layout != nullptr && std::ranges::any_of(layout->names(), is_present)) return layout;
  }
  return nullptr;
}

std::vector<LayerName> find_layers(const Shards& shards, const Config& config) {
  const Family* const known = family_of(config);
  const auto marks_experts = [&](const Tensor& tensor, std::string_view rest) {
    if (known != nullptr && known->stacks != nullptr && tensor.shape.size() > 2 &&
        rest.starts_with(known->stacks->down))
      return true;
    return std::ranges::any_of(families(), [&](const Family& family) { return starts_with_any(rest, family.markers); });
  };
  std::map<std::string_view, bool> is_moe;
  for (const Tensor* tensor : shards.tensors()) {
    if (shards.is_gguf()) {
      note_gguf_layer(tensor->name, is_moe);
      continue;
    }
    const std::string_view prefix = prefix_of(tensor->name);
    const std::string_view rest = std::string_view(tensor->name).substr(prefix.size());
    if (marks_experts(*tensor, rest)) {
      is_moe[prefix] = true;
    } else if (std::ranges::any_of(kExpertNames,
                                   [&](const ExpertNames& names) { return starts_with_any(rest, names); })) {
      is_moe.emplace(prefix, false);
    }
  }

  std::vector<LayerName> layers;
  std::string_view outer;  // The last MoE layer's prefix. An MLP inside that layer is no layer of its own.
  for (const auto& [prefix, has_experts] : is_moe) {
    if (!outer.empty() && prefix.starts_with(outer)) continue;
    if (has_experts) outer = prefix;
    if (!word_in(prefix, kTowerWords)) layers.push_back({last_number(prefix), std::string(prefix), has_experts});
  }
  std::ranges::stable_sort(layers, {}, &LayerName::number);
  return layers;
}

const Family& find_family(const Config& config, const Shards& shards, const LayerName& layer) {
  const Family* const known = family_of(config);
  if (!layer.is_moe) return known != nullptr && !known->has(Trait::kBiases) ? *known : kDenseFamily;
  if (known != nullptr) return *known;
  const auto is_present = [&](std::string_view marker) {
    return !marker.empty() && !shards.starting_with(layer.prefix + std::string(marker)).empty();
  };
  for (const Family& family : families()) {
    if (!config.text("model_type") && std::ranges::any_of(family.markers, is_present)) return family;
  }
  config.refuse("model_type", "the layers of that MoE family are not known; docs/families.md lists those that are",
                Status::kUnsupported);
}

}  // namespace blockscale
