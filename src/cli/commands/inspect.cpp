// blockscale inspect: what a checkpoint holds, from its headers and configs alone.
#include "cli/commands/inspect.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "checkpoint/model/checkpoint.h"
#include "checkpoint/model/layer_options.h"

namespace blockscale::cli {
namespace {

struct FormatTotal {
  int64_t weights = 0;
  int64_t values = 0;
  int64_t bytes = 0;
};

struct LayerSummary {
  LayerName name;
  int64_t bytes = 0;
  std::optional<MoeShape> shape;  // top_k is 0 if no config says.
  std::optional<Format> format;
  std::string obstacle;  // Why `run` would refuse it, if it would.
  std::string why_experts_alone;
};

struct Summary {
  std::set<Dialect> dialects;
  std::map<Format, FormatTotal> formats;
  int64_t unsupported_weights = 0;
  std::string first_unsupported;
  std::optional<std::string> family;
  std::vector<LayerSummary> layers;
};

// A checkpoint that is sound but beyond us is described. Only a damaged one fails.
template <class Step>
std::string obstacle_to(const Step& step) {
  try {
    step();
    return {};
  } catch (const Error& error) {
    if (error.status() != Status::kUnsupported) throw;
    return error.what();
  }
}

void count_weight(const Checkpoint& checkpoint, const Weight& weight, Summary& summary) {
  if (!weight.format) return;
  FormatTotal& total = summary.formats[*weight.format];
  ++total.weights;
  total.values += weight.count() * weight.rows * weight.cols;
  total.bytes += total_bytes(weight.tensors());
  summary.dialects.insert(checkpoint.dialect_of(weight));
}

void describe_layer(const Checkpoint& checkpoint, LayerSummary& layer, Summary& summary) {
  const Config& config = checkpoint.config();
  const LayerTensors tensors = checkpoint.layer_tensors(layer.name);
  const Family& family = *tensors.family;
  if (!summary.family && family.markers_are_unique) summary.family = family.name();
  MoeShape& shape = layer.shape.emplace(tensors.shape);
  shape.top_k = layer.name.is_moe ? read_top_k(config, layer.name, tensors).value_or(0) : 1;
  layer.format = common_format(tensors);
  layer.why_experts_alone = tensors.why_experts_alone;
  MoeDesc desc;
  std::vector<std::string> defaults;
  read_activation(config, family, layer.name, desc, defaults);
  if (layer.name.is_moe && tensors.why_experts_alone.empty()) {
    read_routing(config, layer.name, tensors);
    router_tensors(checkpoint.shards(), config, layer.name, tensors);
  }
}

Summary summarize(const Checkpoint& checkpoint) {
  Summary summary{.family = checkpoint.config().text("model_type")};
  for (const std::string& name : checkpoint.quantized_weight_names()) {
    const std::string obstacle = obstacle_to([&] { count_weight(checkpoint, checkpoint.weight(name), summary); });
    if (!obstacle.empty() && summary.unsupported_weights++ == 0) summary.first_unsupported = obstacle;
  }
  for (const LayerName& name : checkpoint.layers()) {
    LayerSummary layer{name, total_bytes(checkpoint.shards().starting_with(name.prefix))};
    layer.obstacle = obstacle_to([&] { describe_layer(checkpoint, layer, summary); });
    if (layer.obstacle.empty() && !layer.format) layer.obstacle = "it is not quantized";
    summary.layers.push_back(std::move(layer));
  }
  return summary;
}

std::string dialect_names(const Summary& summary) {
  std::vector<std::string_view> names;
  for (const Dialect dialect : summary.dialects) names.push_back(name_of(dialect));
  return fmt::format("{}", fmt::join(names, ", "));
}

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json as_json(const LayerSummary& layer) {
  const auto size = [&](int64_t MoeShape::* member) { return layer.shape ? Json((*layer.shape).*member) : Json(); };
  return Json::Object{{"layer", layer.name.number},
                      {"prefix", layer.name.prefix},
                      {"kind", layer.name.is_moe ? "moe" : "dense"},
                      {"format", layer.format ? Json(name_of(*layer.format)) : Json()},
                      {"experts", size(&MoeShape::experts)},
                      {"top_k", layer.shape && layer.shape->top_k > 0 ? Json(layer.shape->top_k) : Json()},
                      {"hidden", size(&MoeShape::hidden)},
                      {"intermediate", size(&MoeShape::intermediate)},
                      {"shared_intermediate", size(&MoeShape::shared_intermediate)},
                      {"bytes", layer.bytes},
                      {"experts_alone", !layer.why_experts_alone.empty()},
                      {"cannot_run", or_null(layer.obstacle)}};
}

Json as_json(const Shards& shards, const Summary& summary) {
  Json::Object formats;
  for (const auto& [format, total] : summary.formats) {
    formats.emplace_back(name_of(format),
                         Json::Object{{"weights", total.weights}, {"values", total.values}, {"bytes", total.bytes}});
  }
  Json::Array layers;
  for (const LayerSummary& layer : summary.layers) layers.push_back(as_json(layer));
  return Json::Object{{"dialect", or_null(dialect_names(summary))},
                      {"family", or_null(summary.family.value_or(""))},
                      {"files", shards.files().size()},
                      {"tensors", shards.tensors().size()},
                      {"bytes", total_bytes(shards.tensors())},
                      {"formats", std::move(formats)},
                      {"unsupported_weights", summary.unsupported_weights},
                      {"layers", std::move(layers)}};
}

std::string describe(const LayerSummary& layer) {
  std::string text = layer.name.is_moe ? "MoE" : "dense";
  if (layer.format) text += fmt::format(", {}", name_of(*layer.format));
  if (const std::optional<MoeShape>& shape = layer.shape) {
    if (layer.name.is_moe) text += fmt::format(", {} experts", shape->experts);
    if (layer.name.is_moe && shape->top_k > 0) text += fmt::format(", top-{}", shape->top_k);
    text += fmt::format(", hidden {}, intermediate {}", shape->hidden, shape->intermediate);
    if (shape->shared_intermediate > 0) text += fmt::format(", shared {}", shape->shared_intermediate);
  }
  return text + ", " + human_bytes(layer.bytes);
}

void print_row(std::string_view label, std::string_view text) { fmt::print("{:<13} {}\n", label, printable(text)); }

// Like layers in a row share a line.
void print_layers(std::span<const LayerSummary> layers) {
  for (size_t first = 0, end = 0; first < layers.size(); first = end) {
    const LayerSummary& layer = layers[first];
    const std::string text = describe(layer);
    for (end = first + 1; end < layers.size(); ++end) {
      const LayerSummary& next = layers[end];
      if (next.name.number - 1 != layers[end - 1].name.number || describe(next) != text ||
          next.obstacle.empty() != layer.obstacle.empty())
        break;
    }
    if (end - first == 1) {
      print_row(fmt::format("layer {}", layer.name.number), text);
    } else {
      print_row(fmt::format("layers {}-{}", layer.name.number, layers[end - 1].name.number), text + " each");
    }
    if (!layer.obstacle.empty()) print_row("", "cannot run: " + layer.obstacle);
    if (layer.obstacle.empty() && !layer.why_experts_alone.empty())
      print_row("", "run takes the routed experts alone, since " + layer.why_experts_alone);
  }
}

void print_text(const Shards& shards, const Summary& summary) {
  const size_t files = shards.files().size();
  print_row("tensors", fmt::format("{} in {} file{}, {}", shards.tensors().size(), files, files == 1 ? "" : "s",
                                   human_bytes(total_bytes(shards.tensors()))));
  print_row("family", summary.family.value_or("unknown"));
  print_row("dialect", summary.dialects.empty() ? "none: no weight is block-scaled" : dialect_names(summary));
  for (const auto& [format, total] : summary.formats) {
    print_row(name_of(format),
              fmt::format("{} weights, {} values, {}", total.weights, total.values, human_bytes(total.bytes)));
  }
  if (summary.unsupported_weights > 0) {
    print_row("unsupported",
              fmt::format("{} weights; the first: {}", summary.unsupported_weights, summary.first_unsupported));
  }
  print_layers(summary.layers);
}

}  // namespace

ExitStatus inspect(const InspectOptions& options) {
  const Checkpoint checkpoint(options.checkpoint);
  const Summary summary = summarize(checkpoint);
  if (options.json) {
    print_json(as_json(checkpoint.shards(), summary));
  } else {
    print_text(checkpoint.shards(), summary);
  }
  return kDone;
}

}  // namespace blockscale::cli
