// The file behind `run --input`.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "harness/batch.h"

namespace blockscale::cli {

struct LayerInput {
  HiddenStates states;
  std::optional<Routing> routing;  // If the file replaces the router.
};

// Reads all tokens, or the first `tokens`, after checking every tensor against the layer's shape.
LayerInput read_layer_input(const std::filesystem::path& path, const MoeShape& shape, std::optional<int64_t> tokens);

}  // namespace blockscale::cli
