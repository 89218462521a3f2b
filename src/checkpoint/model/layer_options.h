// What the config says about a layer's arithmetic. An option that would change the result is honoured or refused.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/model/families.h"

namespace blockscale {

// A GGUF file's config has this key in place of one that bears on a layer and that we do not know.
inline constexpr std::string_view kUnknownOption = "unknown option";

// `given` is the user's word for a config that names no function. Adds to `defaults` what it took from the family.
ExpertActivation read_activation(const Config& config, const Family& family, std::vector<std::string>& defaults,
                                 std::optional<ActivationFunction> given = std::nullopt);

// Empty if the config does not say.
std::optional<int64_t> read_top_k(const Config& config, int64_t experts);

struct RoutingOptions {
  Router router;
  int64_t top_k = 0;
};

RoutingOptions read_routing(const Config& config, const Family& family, int64_t experts);

}  // namespace blockscale
