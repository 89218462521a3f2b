#include "checkpoint/model/gguf_config.h"

#include <algorithm>
#include <array>
#include <utility>

#include "checkpoint/model/families.h"
#include "checkpoint/model/layer_options.h"
#include "checkpoint/model/module_rules.h"

namespace blockscale {
namespace {

// Those whose feed-forward layers are known to use SiLU.
struct Architecture {
  std::string_view name;
  std::string_view moe_model_type;  // If it has experts.
};

constexpr auto kArchitectures = std::to_array<Architecture>({
    {"gpt-oss", "gpt_oss"},
    {"qwen3moe", "qwen3_moe"},
    {"granitemoe", "granitemoe"},
    {"deepseek2", "deepseek_v3"},
    {"llama", "mixtral"},
    {"qwen2"},
    {"qwen3"},
    {"granite"},
    {"mistral3"},
});

// A config's key, and what follows the architecture's name in GGUF's.
constexpr auto kKeys = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"num_hidden_layers", "block_count"},
    {"hidden_size", "embedding_length"},
    {"intermediate_size", "feed_forward_length"},
    {"moe_intermediate_size", "expert_feed_forward_length"},
    {"num_experts", "expert_count"},
    {"num_experts_per_tok", "expert_used_count"},
    {"n_shared_experts", "expert_shared_count"},
    {"n_group", "expert_group_count"},
    {"topk_group", "expert_group_used_count"},
    {"routed_scaling_factor", "expert_weights_scale"},
    {"norm_topk_prob", "expert_weights_norm"},
    {"scoring_func", "expert_gating_func"},
    {"swiglu_clamp_exp", "swiglu_clamp_exp"},
    {"swiglu_clamp_shexp", "swiglu_clamp_shexp"},
});

// A key with one of these changes what the weights mean, and no tensor shows it.
constexpr std::array<std::string_view, 4> kRotationWords{"hadamard", "rotation", "rotate", "prism."};

// One of the architecture's keys with one of these bears on its feed-forward layers.
constexpr std::array<std::string_view, 7> kLayerWords{"expert", "feed_forward", "ffn",       "moe",
                                                      "glu",    "activation",   "hidden_act"};
// But the tensors' names and shapes say the same as these.
constexpr std::array<std::string_view, 3> kRedundantKeys{"expert_shared_feed_forward_length", "moe_every_n_layers",
                                                         "interleave_moe_layer_step"};

// Fails on a key that concerns every weight. Returns one that concerns only the feed-forward layers, if there is one.
std::optional<std::string> find_unknown_key(const TensorFile& file, const std::string& architecture) {
  std::optional<std::string> unknown;
  if (file.metadata().is_null()) return unknown;
  for (const auto& [key, value] : *file.metadata().object()) {
    if (key.starts_with("general.") || key.starts_with("tokenizer.")) continue;
    if (word_in(key, kRotationWords)) {
      fail(Status::kUnsupported, "{}: has the key '{}', but rotated weights are not supported", file.path().string(),
           key);
    }
    if (!key.starts_with(architecture + ".")) continue;
    const std::string_view own = std::string_view(key).substr(architecture.size() + 1);
    const bool is_known = std::ranges::any_of(kKeys, [&](const auto& pair) { return pair.second == own; }) ||
                          std::ranges::count(kRedundantKeys, own) > 0;
    if (!is_known && word_in(own, kLayerWords) && value.number() != 0.0 && value != Json(false)) unknown = key;
  }
  return unknown;
}

// llama.cpp takes a missing or zero key to mean that the feature is off.
void complete_deepseek(Json& config) {
  const auto is_off = [&](std::string_view key) { return config[key].is_null() || config[key].number() == 0.0; };
  for (const std::string_view key : {"n_group", "topk_group", "routed_scaling_factor"}) {
    if (is_off(key)) config.set(key, 1);
  }
  if (config["norm_topk_prob"].is_null()) config.set("norm_topk_prob", false);
  constexpr std::string_view kScoring = "scoring_func";
  if (is_off(kScoring) || config[kScoring] == Json(1)) config.set(kScoring, "softmax");
  if (config[kScoring] == Json(2)) config.set(kScoring, "sigmoid");
  if (config[kScoring].string() == nullptr) config.set(kScoring, config[kScoring].dump());
}

}  // namespace

Config gguf_config(const TensorFile& first_part) {
  constexpr std::string_view kArchitectureKey = "general.architecture";
  const Json& metadata = first_part.metadata();
  const std::string* named = metadata[kArchitectureKey].string();
  const std::string name = named == nullptr ? "" : *named;
  Json config = Json::Object{{"model_type", metadata[kArchitectureKey]}};
  Config::Spellings spellings{{"model_type", std::string(kArchitectureKey)}};
  for (const auto& [key, theirs] : kKeys) {
    const std::string& spelling = spellings[std::string(key)] = fmt::format("{}.{}", name, theirs);
    config.set(key, metadata[spelling]);
  }
  if (const std::optional<std::string> key = find_unknown_key(first_part, name)) {
    spellings[std::string(kUnknownOption)] = *key;
    config.set(kUnknownOption, metadata[*key].is_null() ? Json(true) : metadata[*key]);
  }
  // Some list a width for each layer.
  if (config["intermediate_size"].array() != nullptr) config.erase("intermediate_size");

  const auto* known = std::ranges::find(kArchitectures, name, &Architecture::name);
  if (known == kArchitectures.end()) config.set(kOfNoFamily, true);
  if (known != kArchitectures.end()) {
    config.set("hidden_act", "silu");
    const bool is_dense_llama = name == "llama" && config["num_experts"].number().value_or(0) == 0;
    if (!known->moe_model_type.empty() && !is_dense_llama) config.set("model_type", known->moe_model_type);
  }
  // GGUF has no key for it, and llama.cpp always renormalises.
  if (name == "qwen3moe") config.set("norm_topk_prob", true);
  if (name == "deepseek2") complete_deepseek(config);
  return {std::move(config), first_part.path().string(), std::move(spellings)};
}

}  // namespace blockscale
