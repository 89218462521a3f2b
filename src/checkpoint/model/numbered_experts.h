// Experts that are stored one by one, as "experts.7.up_proj", in a model of any family.
#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "checkpoint/model/config.h"

namespace blockscale {

inline constexpr std::array<std::string_view, 4> kExpertCountKeys{"num_local_experts", "num_experts",
                                                                  "n_routed_experts", "moe_num_experts"};

struct NumberedExperts {
  int64_t count = 0;
  std::set<std::string_view> modules;  // Those that an expert has, such as "up_proj".
};

// `prefix` is the layer's. Fails if an expert or one of its modules is missing, the last included.
NumberedExperts find_numbered_experts(const Shards& shards, const Config& config, const std::string& prefix);

// "expert 7 is missing: no tensor starts with 'model.layers.0.mlp.experts.7.'"
std::string missing_experts(const std::string& prefix, int64_t found, int64_t wanted);

}  // namespace blockscale
