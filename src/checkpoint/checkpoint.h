// A model on disk: its tensors, its config, and what they mean.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/layer.h"

namespace blockscale {

struct LayerName {
  int64_t number = 0;
  std::string prefix;  // "model.layers.3.mlp."
  bool is_moe = false;
};

class Checkpoint {
 public:
  // A Hugging Face model folder or a .safetensors file. Reads headers and configs, and no weights.
  explicit Checkpoint(const std::filesystem::path& path);
  ~Checkpoint();

  // In numeric order.
  const std::vector<LayerName>& layers() const;

  // Checks every tensor and option of that layer, and starts reading it. By default the first MoE layer, or the first
  // layer if all are dense.
  Layer load_layer(std::optional<int64_t> number = std::nullopt) const;

  // Fails if writing to `output` would replace one of the checkpoint's files.
  void refuse_as_output(const std::filesystem::path& output) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace blockscale
