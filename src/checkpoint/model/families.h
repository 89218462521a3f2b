// What each family of models calls the parts of a feed-forward layer, and what it computes with them.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/model/config.h"
#include "formats/layer.h"

namespace blockscale {

// Names follow the layer's prefix. An empty one means "none".
struct Family {
  std::string_view model_type;
  // Without a model_type, a layer is of the first family for which some tensor starts with one of these.
  std::array<std::string_view, 4> markers;
  bool markers_are_unique = false;  // If not, other models have such names but route differently.

  std::array<std::string_view, 2> router_modules;
  Router router;
  bool reads_norm_topk_prob = false;  // It replaces router.renormalize.
  std::string_view choice_bias;
  std::string_view shared_expert;
  std::string_view width_key = "intermediate_size";

  ExpertActivation activation;
  bool has_biases = false;   // On the router and on every expert.
  bool interleaves = false;  // A stack's even rows are gate and its odd rows up. Otherwise gate is the first half.
};

inline constexpr std::array kFamilies{
    Family{.model_type = "gpt_oss",
           .markers = {"router.bias", "gate.bias", "mlp1_", "experts.gate_up_proj_blocks"},
           .markers_are_unique = true,
           .router_modules = {"router", "gate"},
           .router = {.renormalize = true},
           .activation = {.alpha = 1.702F, .limit = 7, .up_offset = 1},
           .has_biases = true,
           .interleaves = true},
    Family{.model_type = "granitemoe",
           .markers = {"router.layer.", "input_linear."},
           .markers_are_unique = true,
           .router_modules = {"router.layer", "router"},
           .router = {.renormalize = true}},
    Family{.model_type = "deepseek_v3",
           .markers = {"gate.e_score_correction_bias", "shared_experts."},
           .router_modules = {"gate"},
           .router = {.score = ScoreFunction::kSigmoid, .renormalize = true},
           .reads_norm_topk_prob = true,
           .choice_bias = "gate.e_score_correction_bias",
           .shared_expert = "shared_experts.",
           .width_key = "moe_intermediate_size"},
    Family{.model_type = "mixtral",
           .markers = {"experts.0.w1."},
           .router_modules = {"gate"},
           .router = {.renormalize = true}},
    Family{.model_type = "qwen3_moe",
           .markers = {"experts.", "gate.weight"},
           .router_modules = {"gate"},
           .reads_norm_topk_prob = true,
           .width_key = "moe_intermediate_size"},
};

// The gated MLP of any model, be it all dense or only in its first layers.
inline constexpr Family kDenseFamily{.model_type = "dense"};

// Gate, up and down, when each expert has modules of its own. Exporters use either for any family.
using ExpertNames = std::array<std::string_view, 3>;
inline constexpr std::array kExpertNames{ExpertNames{"gate_proj", "up_proj", "down_proj"},
                                         ExpertNames{"w1", "w3", "w2"}};

// All experts in two tensors: gate and up together, and down.
struct StackNames {
  std::array<std::string_view, 2> weights;
  std::array<std::string_view, 2> biases;
};

inline constexpr std::array kStackNames{
    StackNames{{"experts.gate_up_proj", "experts.down_proj"}, {"experts.gate_up_proj_bias", "experts.down_proj_bias"}},
    StackNames{{"mlp1_weight", "mlp2_weight"}, {"mlp1_bias", "mlp2_bias"}},
    StackNames{{"input_linear.weight", "output_linear.weight"}, {"input_linear.bias", "output_linear.bias"}},
};

// The original gpt-oss keeps the norm that comes before the layer inside it.
inline constexpr std::string_view kPrecedingNorm = "norm.scale";

// GGUF has one set of names for every family. They follow "blk.3.ffn_", but for the choice bias.
namespace gguf_names {
inline constexpr std::string_view kLayer = "ffn_";
inline constexpr ExpertNames kDense{"gate", "up", "down"};
inline constexpr ExpertNames kStacks{"gate_exps", "up_exps", "down_exps"};
inline constexpr ExpertNames kShared{"gate_shexp", "up_shexp", "down_shexp"};
inline constexpr StackNames kFusedStacks{{"gate_up_exps.weight", "down_exps.weight"},
                                         {"gate_up_exps.bias", "down_exps.bias"}};
inline constexpr std::string_view kRouter = "gate_inp";
inline constexpr std::string_view kChoiceBias = "exp_probs_b.bias";
inline constexpr std::array<std::string_view, 2> kPrecedingNorm{"norm.weight", "norm.bias"};
}  // namespace gguf_names

struct LayerName {
  int64_t number = 0;
  std::string prefix;  // "model.layers.3.mlp."
  bool is_moe = false;
};

// Null if each of the layer's experts has its own tensors.
const StackNames* find_stacks(const Shards& shards, const LayerName& layer);

// By number. A layer whose name has none is layer 0. Those of other towers and of draft heads are left out.
std::vector<LayerName> find_layers(const Shards& shards);

// Fails if the model's MoE layers are of no family that we know.
const Family& find_family(const Config& config, const Shards& shards, const LayerName& layer);

}  // namespace blockscale
