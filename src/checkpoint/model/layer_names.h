// What checkpoints call the parts of a feed-forward layer. Names follow the layer's prefix.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/model/families.h"

namespace blockscale {

// Gate, up and down, when each expert has modules of its own. Exporters use these for any family.
using ExpertNames = std::array<std::string_view, 3>;
inline constexpr std::array kExpertNames{ExpertNames{"gate_proj", "up_proj", "down_proj"},
                                         ExpertNames{"w1", "w3", "w2"},
                                         ExpertNames{"linear_gate", "up_proj", "down_proj"}};

// A layer has at most one of each of these, and only if its family has such a part.
inline constexpr auto kRouterModules =
    std::to_array<std::string_view>({"gate", "router", "router.layer", "router.gate", "gate.wg"});
inline constexpr auto kChoiceBiases = std::to_array<std::string_view>(
    {"gate.e_score_correction_bias", "e_score_correction_bias", "experts.e_score_correction_bias",
     "moe_statics.e_score_correction_bias", "gate.bias", "gate.expert_bias", "expert_bias", "router_bias"});
inline constexpr auto kSharedModules =
    std::to_array<std::string_view>({"shared_experts.", "shared_expert.", "shared_mlp."});
// Step's lies beside the layer, and not in it.
inline constexpr std::string_view kSharedSibling = "share_expert.";

// The original gpt-oss keeps the norm that comes before the layer inside it.
inline constexpr std::string_view kPrecedingNorm = "norm.scale";

// GGUF has one set of names for every family. They follow "blk.3.ffn_", but for the choice bias.
namespace gguf_names {
inline constexpr std::string_view kLayer = "ffn_";
inline constexpr ExpertNames kDense{"gate", "up", "down"};
inline constexpr ExpertNames kShared{"gate_shexp", "up_shexp", "down_shexp"};
inline constexpr StackLayout kStacks{.gate = "gate_exps.weight", .up = "up_exps.weight", .down = "down_exps.weight"};
inline constexpr StackLayout kFusedStacks{.gate_up = "gate_up_exps.weight", .down = "down_exps.weight"};
inline constexpr std::string_view kRouter = "gate_inp";
inline constexpr std::string_view kChoiceBias = "exp_probs_b.bias";
inline constexpr std::array<std::string_view, 2> kPrecedingNorm{"norm.weight", "norm.bias"};
}  // namespace gguf_names

struct LayerName {
  int64_t number = 0;
  std::string prefix;  // "model.layers.3.mlp."
  bool is_moe = false;
};

// "up_proj.bias" for "up_proj.weight", and "experts.down_proj_bias" for "experts.down_proj".
std::string bias_name(std::string_view weight);

// Null if each of the layer's experts has its own tensors.
const StackLayout* find_stacks(const Shards& shards, const LayerName& layer, const Family& family);

// By number. A layer whose name has none is layer 0. Those of other towers and of draft heads are left out.
std::vector<LayerName> find_layers(const Shards& shards, const Config& config);

// Fails if the model's MoE layers are of no family that we know.
const Family& find_family(const Config& config, const Shards& shards, const LayerName& layer);

}  // namespace blockscale
