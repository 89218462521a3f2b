#include "checkpoint/model/checkpoint.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "checkpoint/files/gguf_records.h"
#include "checkpoint/model/layer_options.h"

namespace blockscale {
namespace {

std::vector<float> finite_floats(const Tensor& tensor) {
  std::vector<float> values = tensor.floats();
  const auto odd = std::ranges::find_if_not(values, [](float value) { return std::isfinite(value); });
  if (odd != values.end()) fail_tensor(tensor, "holds {} at element {}", *odd, odd - values.begin());
  return values;
}

void load_experts(const LayerTensors& tensors, Layer& layer) {
  std::map<const Tensor*, std::vector<float>> biases;  // A stack's is shared by all its experts.
  const auto load = [&](const Projection& projection) {
    const RowRange& rows = projection.rows;
    Linear linear{.weight = projection.weight.read(projection.index, rows, layer.storage)};
    if (projection.bias != nullptr) {
      std::vector<float>& all = biases[projection.bias];
      if (all.empty()) all = finite_floats(*projection.bias);
      for (int64_t row = 0; row < rows.count; ++row) {
        linear.bias.push_back(all[projection.index * projection.weight.rows + rows.first + row * rows.step]);
      }
    }
    return linear;
  };
  for (const auto& [gate, up, down] : tensors.experts) layer.experts.push_back({load(gate), load(up), load(down)});
}

std::string_view type_of(const Weight& weight) {
  return weight.format ? name_of(*weight.format) : std::string_view(weight.elements->dtype);
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& path)
    : shards_(path),
      config_(Config::of(shards_)),
      declarations_(read_declarations(config_, shards_)),
      layers_(find_layers(shards_)) {}

std::vector<std::string> Checkpoint::quantized_weight_names() const {
  std::vector<std::string> names;
  for (const Tensor* tensor : shards_.tensors()) {
    if (shards_.is_gguf()) {
      if (gguf_format(*tensor)) names.push_back(tensor->name);
    } else if (std::optional<std::string> name = quantized_weight_name(*tensor)) {
      names.push_back(std::move(*name));
    } else if (holds_unknown_codes(shards_, *tensor)) {
      names.push_back(tensor->name);
    }
  }
  std::ranges::sort(names);
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

const LayerName& Checkpoint::find_layer(std::optional<int64_t> number) const {
  const std::string path = shards_.path().string();
  if (layers_.empty()) {
    fail(Status::kBadFile, "{}: holds no MoE layer or gated MLP, such as 'model.layers.0.mlp.gate_proj.weight'", path);
  }
  if (!number) {
    const auto first_moe = std::ranges::find(layers_, true, &LayerName::is_moe);
    number = (first_moe == layers_.end() ? layers_.front() : *first_moe).number;
  }
  const auto found = std::ranges::equal_range(layers_, *number, {}, &LayerName::number);
  if (found.empty()) {
    fail(Status::kInvalidArgument, "{}: has no layer {}; its first is {} and its last is {}", path, *number,
         layers_.front().number, layers_.back().number);
  }
  if (found.size() > 1) {
    fail(Status::kUnsupported, "{}: both '{}' and '{}' are layer {}", path, found[0].prefix, found[1].prefix, *number);
  }
  return found.front();
}

void Checkpoint::load_router(const LayerName& name, const LayerTensors& tensors, Layer& layer) const {
  const RoutingOptions options = read_routing(config_, *tensors.family, layer.desc.shape.experts);
  layer.router = options.router;
  layer.desc.shape.top_k = options.top_k;

  const auto [weight, bias, choice_bias] = router_tensors(shards_, name, tensors);
  layer.router_weight = finite_floats(*weight);
  if (bias != nullptr) layer.router_bias = finite_floats(*bias);
  if (choice_bias != nullptr) layer.choice_bias = finite_floats(*choice_bias);
}

Layer Checkpoint::load_layer(std::optional<int64_t> number, bool with_router,
                             std::optional<ActivationFunction> function) const {
  const LayerName& name = find_layer(number);
  const LayerTensors tensors = layer_tensors(name);
  Layer layer{.number = name.number,
              .desc = {.format = common_format(tensors).value_or(Format::kNvfp4),  // Reading plain floats fails below.
                       .shape = tensors.shape,
                       .has_bias = tensors.first().bias != nullptr}};
  layer.desc.activation = read_activation(config_, *tensors.family, layer.defaults, function);
  load_experts(tensors, layer);
  for (const Tensor* tensor : tensors.ignored) layer.ignored.push_back(tensor->name);

  layer.desc.shape.top_k = 1;
  if (name.is_moe && with_router) load_router(name, tensors, layer);
  return layer;
}

std::optional<Format> common_format(const LayerTensors& tensors) {
  const Weight& first = tensors.first().weight;
  for (const ExpertTensors& expert : tensors.experts) {
    for (const Projection& projection : expert) {
      const Weight& weight = projection.weight;
      if (weight.format != first.format) {
        fail(Status::kUnsupported, "{} is {} and '{}' is {}, but a layer must have one format", where(*weight.elements),
             type_of(weight), first.elements->name, type_of(first));
      }
    }
  }
  return first.format;
}

}  // namespace blockscale
