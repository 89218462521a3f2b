#include "checkpoint/model/checkpoint.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "checkpoint/files/gguf_records.h"
#include "checkpoint/files/hub_cache.h"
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
  for (const ExpertTensors& parts : tensors.experts) {
    layer.experts.push_back(
        {parts.size() > 2 ? load(parts.front()) : Linear{}, load(parts.end()[-2]), load(parts.back())});
  }
}

std::vector<int32_t> token_experts(const Tensor& table, const MoeShape& shape) {
  const DType dtype = table.plain_dtype().value_or(DType::kF32);
  if (is_float(dtype) || table.shape.size() != 2 || table.shape[0] == 0 || table.shape[1] != shape.top_k) {
    fail_tensor(table, "is {}, but must be I32 or I64 [vocabulary, {}]", table.describe(), shape.top_k);
  }
  std::vector<int32_t> ids(table.shape[0] * shape.top_k);
  for (int64_t at = 0; at < std::ssize(ids); ++at) {
    const int64_t id = table.integer(at);
    if (id < 0 || id >= shape.experts)
      fail_tensor(table, "holds {} at element {}, but there are {} experts", id, at, shape.experts);
    ids[at] = static_cast<int32_t>(id);
  }
  return ids;
}

std::string_view type_of(const Weight& weight) {
  return weight.format ? name_of(*weight.format) : std::string_view(weight.elements->dtype);
}

std::optional<Format> format_of_all(std::span<const ExpertTensors> experts) {
  const Weight& first = experts[0][0].weight;
  for (const ExpertTensors& expert : experts) {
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

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& path)
    : shards_(path_or_cached_model(path)),
      config_(Config::of(shards_)),
      declarations_(read_declarations(config_, shards_)),
      layers_(find_layers(shards_, config_)) {}

Dialect Checkpoint::dialect_of(const Weight& weight) const {
  const Dialect spelled = weight.spelling->dialect;
  if (spelled == Dialect::kModelOpt && (weight.high_nibble_first || weight.scale_layout != ScaleLayout::kLinear))
    return Dialect::kComfyUi;
  return !declarations_.empty() && weight.dialects().contains(declarations_.front().dialect)
             ? declarations_.front().dialect
             : spelled;
}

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
  const RoutingOptions options = read_routing(config_, name, tensors);
  layer.desc.shape.top_k = options.top_k;

  const RouterTensors found = router_tensors(shards_, config_, name, tensors);
  LayerRouter& router = layer.router.emplace(
      LayerRouter{.choice = options.router, .weight = finite_floats(*found.weight), .logit_cap = options.logit_cap});
  if (found.bias != nullptr) router.bias = finite_floats(*found.bias);
  if (found.choice_bias != nullptr) router.choice_bias = finite_floats(*found.choice_bias);
  if (found.token_experts != nullptr) router.token_experts = token_experts(*found.token_experts, layer.desc.shape);
  if (found.scaling != nullptr) router.choice.scaling *= finite_floats(*found.scaling).front();
  router.choice_bias.insert(router.choice_bias.end(), tensors.always_chosen, std::numeric_limits<float>::max());
}

Layer Checkpoint::load_layer(std::optional<int64_t> number, bool with_router,
                             std::optional<ActivationFunction> function) const {
  const LayerName& name = find_layer(number);
  const LayerTensors tensors = layer_tensors(name);
  Layer layer{.number = name.number,
              .desc = {.format = common_format(tensors).value_or(Format::kNvfp4),  // Reading plain floats fails below.
                       .shape = tensors.shape,
                       .has_bias = tensors.first().bias != nullptr}};
  if (tensors.shape.shared_intermediate > 0)
    layer.desc.shared_format = format_of_all(std::span(tensors.experts).last(1));
  read_activation(config_, *tensors.family, name, layer.desc, layer.defaults, function);
  load_experts(tensors, layer);
  if (tensors.shared_gate != nullptr) layer.shared_gate = finite_floats(*tensors.shared_gate);
  for (const Tensor* tensor : tensors.ignored) layer.ignored.push_back(tensor->name);

  layer.why_experts_alone = tensors.why_experts_alone;
  layer.desc.shape.top_k = 1;
  if (!name.is_moe || !with_router) return layer;
  if (layer.why_experts_alone.empty()) {
    load_router(name, tensors, layer);
  } else {
    layer.desc.shape.top_k = read_top_k(config_, name, tensors).value_or(1);
  }
  return layer;
}

std::optional<Format> common_format(const LayerTensors& tensors) {
  return format_of_all(std::span(tensors.experts).first(tensors.shape.experts));
}

}  // namespace blockscale
