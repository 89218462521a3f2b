// A model on disk: its tensors, its config, and what they mean.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/model/layer.h"
#include "checkpoint/model/layer_tensors.h"

namespace blockscale {

class Checkpoint {
 public:
  // A Hugging Face model folder or the name of a cached one, a .safetensors file or a GGUF file. Reads headers and
  // configs, and no weights.
  explicit Checkpoint(const std::filesystem::path& path);

  const Shards& shards() const { return shards_; }
  const Config& config() const { return config_; }
  std::span<const Declaration> declarations() const { return declarations_; }
  // In numeric order.
  const std::vector<LayerName>& layers() const { return layers_; }

  // Of every weight that is quantized in any way, in a layer or not. Sorted.
  std::vector<std::string> quantized_weight_names() const;
  Weight weight(const std::string& name) const { return describe_weight(shards_, declarations_, name); }
  // Where dialects spell a block-scaled weight alike, the config decides.
  Dialect dialect_of(const Weight& weight) const;
  std::vector<ExpertSet> expert_sets(const LayerName& name) const {
    return ExpertReader(shards_, config_, declarations_, name).read_sets();
  }
  LayerTensors layer_tensors(const LayerName& name) const {
    return find_layer_tensors(shards_, config_, declarations_, name);
  }

  // Checks every tensor and option of that layer, and starts reading it. By default the first MoE layer, or the first
  // layer if all are dense. Without the router, none of its tensors or options is needed, and top_k is left at 1.
  // `function` is needed if the config names no activation.
  Layer load_layer(std::optional<int64_t> number = std::nullopt, bool with_router = true,
                   std::optional<ActivationFunction> function = std::nullopt) const;

 private:
  const LayerName& find_layer(std::optional<int64_t> number) const;
  void load_router(const LayerName& name, const LayerTensors& tensors, Layer& layer) const;

  Shards shards_;
  Config config_;
  std::vector<Declaration> declarations_;
  std::vector<LayerName> layers_;
};

// The one format of a layer's routed experts, or nothing if they are all plain floats. Fails if they differ.
std::optional<Format> common_format(const LayerTensors& tensors);

}  // namespace blockscale
