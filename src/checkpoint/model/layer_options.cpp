#include "checkpoint/model/layer_options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/limits.h"

namespace blockscale {
namespace {

// Other models with the same tensors use these to change what an expert computes.
constexpr std::array<std::string_view, 3> kForeignOptions{"mlp_multipliers", "activation_sparsity_pattern",
                                                          kUnknownOption};
constexpr float kNoLimit = ExpertActivation{}.limit;
constexpr std::string_view kAlpha = "swiglu_alpha";
constexpr std::string_view kLimit = "swiglu_limit";

// Families have different names for the same thing. The first of each list is the usual one.
using Keys = std::span<const std::string_view>;
constexpr auto kActivationKeys =
    std::to_array<std::string_view>({"hidden_act", "hidden_activation", "activation_function", "mlp_hidden_act"});
constexpr auto kBetaKeys = std::to_array<std::string_view>({"activation_situ_beta", "mlp_gate_softcap"});
constexpr auto kLinearBetaKeys = std::to_array<std::string_view>({"activation_situ_linear_beta", "mlp_up_softcap"});
constexpr auto kLayerLimits = std::to_array<std::string_view>({"swiglu_limits", "expert_swiglu_limit_list"});
constexpr auto kLayerSharedLimits =
    std::to_array<std::string_view>({"swiglu_limits_shared", "share_expert_swiglu_limit_list"});
constexpr auto kTopKKeys =
    std::to_array<std::string_view>({"num_experts_per_tok", "experts_per_token", "num_experts_per_token",
                                     "top_k_experts", "moe_topk", "moe_top_k", "moe_k"});
constexpr auto kScoreKeys = std::to_array<std::string_view>(
    {"scoring_func", "score_func", "score_function", "moe_router_activation", "moe_router_activation_func"});
constexpr auto kRenormalizeKeys = std::to_array<std::string_view>({"norm_topk_prob", "moe_renormalize"});
constexpr auto kGroupKeys = std::to_array<std::string_view>({"n_group", "num_expert_group"});
constexpr auto kScalingKeys =
    std::to_array<std::string_view>({"routed_scaling_factor", "moe_routed_scaling_factor", "moe_router_scaling_factor",
                                     "router_scaling_factor", "route_scale"});

// The first that the config has, or else the usual one.
std::string_view key_among(const Config& config, Keys keys) {
  const auto found = std::ranges::find_if(keys, [&](std::string_view key) { return !config.find(key).is_null(); });
  return found != keys.end() ? *found : keys.front();
}

// A config whose `key` has this layer's value, if it lists one for each layer.
Config of_layer(const Config& config, std::string_view key, int64_t layer) {
  const Json::Array* values = config.find(key).array();
  if (values == nullptr) return config;
  if (layer >= std::ssize(*values)) config.refuse(key, fmt::format("has no entry for layer {}", layer));
  return {Json::Object{{std::string(key), (*values)[layer]}}, config.source()};
}

[[noreturn]] void fail_for_want_of(const Config& config, std::string_view key) {
  fail(Status::kUnsupported,
       "{}: {}, and routing needs its '{}'; add that, or put topk_ids and topk_weights in the input", config.source(),
       config.exists() ? "is incomplete" : "there is no such file", config.spelling(key));
}

int64_t read_count(const Config& config, std::string_view key, int64_t highest, std::string_view why) {
  const std::optional<int64_t> count = config.integer(key);
  if (!count) fail_for_want_of(config, key);
  if (*count < 1 || *count > highest) config.refuse(key, fmt::format("must be from 1 to {}, {}", highest, why));
  return *count;
}

void require_if_present(const Config& config, std::string_view key, std::string_view only) {
  if (config.text(key).value_or(std::string(only)) != only) {
    config.refuse(key, fmt::format("only \"{}\" is supported", only), Status::kUnsupported);
  }
}

// Families keep inventing names for SwiGLU's clamps and factors, so any number under such a name counts.
void refuse_foreign_options(const Config& config, const Json& section, const Family& family) {
  if (section.object() == nullptr) return;
  for (const auto& [key, value] : *section.object()) {
    const bool is_list = std::ranges::count(kLayerLimits, key) + std::ranges::count(kLayerSharedLimits, key) > 0;
    const bool is_read = key == kAlpha || key == kLimit || (is_list && family.has(Trait::kReadsLimitOfEachLayer));
    const bool shapes_swiglu =
        key.find("swiglu") != std::string::npos && !is_read && (value.number() || value.array() != nullptr);
    if (shapes_swiglu || (std::ranges::count(kForeignOptions, key) > 0 && !value.is_null())) {
      config.refuse(key, "that option is not supported", Status::kUnsupported);
    }
  }
}

ActivationFunction function_named(const Config& config, std::string_view key, std::string_view name) {
  std::vector<std::string> known;
  for (const ActivationInfo& info : kActivationFunctions) {
    if (!name.empty() && std::ranges::count(info.config_names, name) > 0) return info.function;
    known.push_back(fmt::format("\"{}\"", info.config_names.front()));
  }
  config.refuse(key, fmt::format("only {} is supported", fmt::join(known, " or ")), Status::kUnsupported);
}

float read_positive(const Config& config, std::string_view key, bool may_be_infinite = false) {
  const auto value = static_cast<float>(*config.number(key));
  if (std::isnan(value) || value <= 0 || (std::isinf(value) && !may_be_infinite)) {
    config.refuse(key, may_be_infinite ? "must be above 0" : "must be finite and above 0");
  }
  return value;
}

void read_function(const Config& config, const Family& family, std::optional<ActivationFunction> given,
                   ExpertActivation& activation, std::vector<std::string>& defaults) {
  // A family that clamps or caps has its function built in, so no config can change it.
  const bool caps = activation.function == ActivationFunction::kSitu;
  const bool is_built_in = caps || std::isfinite(activation.limit);
  bool is_named = false;
  for (const std::string_view key : kActivationKeys) {
    const std::optional<std::string> name = config.text(key);
    if (!name || (*name == "swigluoai" && activation.up_offset != 0) || (*name == "silu" && caps)) continue;
    const ActivationFunction function = function_named(config, key, *name);
    if ((is_named || is_built_in || !activation.gated) && function != activation.function) {
      config.refuse(key, fmt::format("this model's activation is {}", name_of(activation.function)),
                    Status::kUnsupported);
    }
    activation.function = function;
    is_named = true;
  }
  if (given && (is_named || is_built_in) && *given != activation.function) {
    fail(Status::kInvalidArgument, "--hidden-act is {}, but this model's activation is {}", name_of(*given),
         name_of(activation.function));
  }
  if (given) activation.function = *given;
  if (is_named || is_built_in || given) return;
  // The same tensors serve any function, so only a type whose default we know can stand in for the key.
  const std::optional<std::string> type = config.text("model_type");
  if (!type || (&family == &kDenseFamily && *type != "llama")) {
    fail(Status::kUnsupported, "{}: {}, so the activation is unknown; add 'hidden_act' to it, or give run --hidden-act",
         config.source(), config.exists() ? "has no 'hidden_act'" : "there is no such file");
  }
  defaults.push_back(fmt::format("hidden_act {}", name_of(activation.function)));
}

void read_situ(const Config& config, ExpertActivation& activation) {
  const std::string_view beta = key_among(config, kBetaKeys);
  const std::string_view linear_beta = key_among(config, kLinearBetaKeys);
  if (!config.number(beta)) config.refuse(beta, "SiTU needs it", Status::kUnsupported);
  activation.situ_beta = read_positive(config, beta);
  if (config.number(linear_beta).value_or(0) != 0) activation.situ_linear_beta = read_positive(config, linear_beta);
}

// A null or a 0 in the list means no clamp.
float limit_of_layer(const Config& config, Keys keys, int64_t layer) {
  const std::string_view key = key_among(config, keys);
  const Config own = of_layer(config, key, layer);
  return own.number(key).value_or(0) == 0 ? kNoLimit : read_positive(own, key, true);
}

void read_groups(const Config& config, const Family& family, int64_t experts, RoutingOptions& options) {
  Router& router = options.router;
  if (router.group_score == GroupScore::kBest) {
    if (config.text("topk_method").value_or("greedy") == "greedy") return;
    require_if_present(config, "topk_method", "group_limited_greedy");
  } else if (family.has(Trait::kChoiceBias)) {
    require_if_present(config, "topk_method", "noaux_tc");
  }
  const std::string_view key = key_among(config, kGroupKeys);
  router.groups = read_count(config, key, experts, "the number of experts");
  if (experts % router.groups != 0) config.refuse(key, fmt::format("must divide the {} experts", experts));
  router.groups_kept = read_count(config, "topk_group", router.groups, "the number of groups");
  if (router.groups_kept * (experts / router.groups) < options.top_k) {
    config.refuse("topk_group", fmt::format("that leaves fewer than the top {} experts", options.top_k));
  }
}

}  // namespace

void read_activation(const Config& config, const Family& family, const LayerName& layer, MoeDesc& desc,
                     std::vector<std::string>& defaults, std::optional<ActivationFunction> given) {
  ExpertActivation activation = family.activation;
  refuse_foreign_options(config, config.document(), family);
  refuse_foreign_options(config, config.document()["text_config"], family);
  read_function(config, family, given, activation, defaults);
  if (activation.function == ActivationFunction::kSitu) read_situ(config, activation);
  if (config.flag("moe_apply_router_weight_on_input") == true) activation.weighs_input = true;

  if (config.number(kAlpha)) {
    if (activation.alpha == 1) config.refuse(kAlpha, "that family's activation has no alpha", Status::kUnsupported);
    activation.alpha = read_positive(config, kAlpha);
  }
  if (config.number(kLimit)) {
    if (std::isinf(activation.limit)) config.refuse(kLimit, "that family is not known to clamp", Status::kUnsupported);
    activation.limit = read_positive(config, kLimit, true);
  } else if (std::isfinite(activation.limit)) {
    defaults.push_back(fmt::format("{} {}", kLimit, activation.limit));
  }

  float shared_limit = family.has(Trait::kOnlyRoutedClamp) ? kNoLimit : activation.limit;
  if (family.has(Trait::kReadsLimitOfEachLayer)) {
    activation.limit = limit_of_layer(config, kLayerLimits, layer.number);
    shared_limit = limit_of_layer(config, kLayerSharedLimits, layer.number);
  }
  // A dense layer is computed as a shared expert is.
  if (!layer.is_moe) {
    activation.limit = shared_limit;
    activation.weighs_input = false;
  }
  desc.activation = activation;
  desc.shared_limit = shared_limit;
}

std::optional<int64_t> read_top_k(const Config& config, const LayerName& name, const LayerTensors& layer) {
  const int64_t experts = layer.shape.experts - layer.always_chosen;
  const int64_t most = std::min(experts, kMaxTopK - layer.always_chosen);
  std::optional<int64_t> top_k;
  for (const std::string_view key : kTopKKeys) {
    if (config.find(key).is_null()) continue;
    const int64_t value = read_count(of_layer(config, key, name.number), key, most,
                                     most == experts ? "the number of experts" : "the limit");
    if (top_k.value_or(value) != value)
      config.refuse(key, fmt::format("'{}' is {}", key_among(config, kTopKKeys), *top_k));
    top_k = value;
  }
  return top_k ? std::optional(*top_k + layer.always_chosen) : std::nullopt;
}

RoutingOptions read_routing(const Config& config, const LayerName& name, const LayerTensors& layer) {
  const Family& family = *layer.family;
  if (!family.markers_are_unique && !config.text("model_type")) fail_for_want_of(config, "model_type");
  const std::optional<int64_t> top_k = read_top_k(config, name, layer);
  if (!top_k) fail_for_want_of(config, kTopKKeys[0]);
  RoutingOptions options{*family.router, *top_k};
  Router& router = options.router;
  for (const std::string_view key : kScoreKeys) require_if_present(config, key, name_of(router.score));
  if (family.has(Trait::kReadsRenormalize)) {
    router.renormalize = config.flag(key_among(config, kRenormalizeKeys)).value_or(router.renormalize);
  }
  if (family.has(Trait::kReadsGroups)) read_groups(config, family, layer.shape.experts, options);
  if (family.has(Trait::kReadsScaling)) {
    const std::string_view key = key_among(config, kScalingKeys);
    if (!config.number(key)) fail_for_want_of(config, key);
    router.scaling = read_positive(config, key);
  }
  constexpr std::string_view kCap = "moe_router_logit_softcapping";
  if (config.number(kCap).value_or(0) != 0) options.logit_cap = read_positive(config, kCap);
  return options;
}

}  // namespace blockscale
