// What the config says about a layer's arithmetic. An option that would change the result is honoured or refused.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/model/layer_tensors.h"

namespace blockscale {

// A GGUF file's config has this key in place of one that bears on a layer and that we do not know.
inline constexpr std::string_view kUnknownOption = "unknown option";

// Sets the activation and the shared expert's limit. `given` is the user's word for a config that names no function.
// Adds to `defaults` what it took from the family.
void read_activation(const Config& config, const Family& family, const LayerName& layer, MoeDesc& desc,
                     std::vector<std::string>& defaults, std::optional<ActivationFunction> given = std::nullopt);

// Empty if the config does not say. Experts that are always chosen count.
std::optional<int64_t> read_top_k(const Config& config, const LayerName& name, const LayerTensors& layer);

struct RoutingOptions {
  Router router;
  int64_t top_k = 0;
  float logit_cap = 0;
};

RoutingOptions read_routing(const Config& config, const LayerName& name, const LayerTensors& layer);

}  // namespace blockscale
