// What `run` gives a layer: the file behind --input, or seeded values.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "harness/batch.h"

namespace blockscale::cli {

struct LayerInput {
  HiddenStates states;
  Routing routing;
};

// Reads all tokens, or the first `tokens`, after checking every tensor against the layer's shape. The file's routing
// replaces the layer's own.
LayerInput read_layer_input(const std::filesystem::path& path, const Layer& layer, std::optional<int64_t> tokens);

// What the layer needs beside the hidden states is seeded too.
LayerInput seeded_layer_input(const Layer& layer, int64_t tokens);

}  // namespace blockscale::cli
