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
constexpr std::string_view kAlpha = "swiglu_alpha";
constexpr std::string_view kLimit = "swiglu_limit";
constexpr std::array<std::string_view, 3> kActivationKeys{"hidden_act", "hidden_activation", "activation_function"};
constexpr std::array<std::string_view, 2> kTopKKeys{"num_experts_per_tok", "experts_per_token"};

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
void refuse_foreign_options(const Config& config, const Json& section) {
  if (section.object() == nullptr) return;
  for (const auto& [key, value] : *section.object()) {
    const bool shapes_swiglu = key.find("swiglu") != std::string::npos && key != kAlpha && key != kLimit &&
                               (value.number() || value.array() != nullptr);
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

void read_groups(const Config& config, int64_t experts, RoutingOptions& options) {
  Router& router = options.router;
  require_if_present(config, "scoring_func", "sigmoid");
  require_if_present(config, "topk_method", "noaux_tc");
  router.groups = read_count(config, "n_group", experts, "the number of experts");
  if (experts % router.groups != 0) config.refuse("n_group", fmt::format("must divide the {} experts", experts));
  router.groups_kept = read_count(config, "topk_group", router.groups, "the number of groups");
  if (router.groups_kept * (experts / router.groups) < options.top_k) {
    config.refuse("topk_group", fmt::format("that leaves fewer than the top {} experts", options.top_k));
  }
  constexpr std::string_view kScaling = "routed_scaling_factor";
  const std::optional<double> scaling = config.number(kScaling);
  if (!scaling) fail_for_want_of(config, kScaling);
  router.scaling = static_cast<float>(*scaling);
  if (!std::isfinite(router.scaling) || router.scaling <= 0) config.refuse(kScaling, "must be finite and above 0");
}

}  // namespace

ExpertActivation read_activation(const Config& config, const Family& family, std::vector<std::string>& defaults,
                                 std::optional<ActivationFunction> given) {
  ExpertActivation activation = family.activation;
  const bool clamps = std::isfinite(activation.limit);
  refuse_foreign_options(config, config.document());
  refuse_foreign_options(config, config.document()["text_config"]);

  bool names_activation = false;
  for (const std::string_view key : kActivationKeys) {
    const std::optional<std::string> name = config.text(key);
    if (!name) continue;
    const ActivationFunction function = function_named(config, key, *name);
    // A family that clamps has its function built in, so no config can change it.
    if ((names_activation || clamps) && function != activation.function) {
      config.refuse(key, fmt::format("this model's activation is {}", name_of(activation.function)),
                    Status::kUnsupported);
    }
    activation.function = function;
    names_activation = true;
  }
  if (given && (names_activation || clamps) && *given != activation.function) {
    fail(Status::kInvalidArgument, "--hidden-act is {}, but this model's activation is {}", name_of(*given),
         name_of(activation.function));
  }
  if (given) activation.function = *given;
  if (!names_activation && !clamps && !given) {
    // The same tensors serve any function, so only a type whose default we know can stand in for the key.
    const std::optional<std::string> type = config.text("model_type");
    if (!type || (&family == &kDenseFamily && *type != "llama")) {
      fail(Status::kUnsupported,
           "{}: {}, so the activation is unknown; add 'hidden_act' to it, or give run --hidden-act", config.source(),
           config.exists() ? "has no 'hidden_act'" : "there is no such file");
    }
    defaults.emplace_back("hidden_act silu");
  }

  if (const std::optional<double> alpha = config.number(kAlpha)) {
    if (!clamps) config.refuse(kAlpha, "that option is supported only for gpt-oss", Status::kUnsupported);
    activation.alpha = static_cast<float>(*alpha);
    if (!std::isfinite(activation.alpha) || activation.alpha <= 0) config.refuse(kAlpha, "must be finite and above 0");
  }

  if (const std::optional<double> limit = config.number(kLimit)) {
    if (!clamps) config.refuse(kLimit, "only gpt-oss is known to clamp", Status::kUnsupported);
    activation.limit = static_cast<float>(*limit);
    if (std::isnan(activation.limit) || activation.limit <= 0) config.refuse(kLimit, "must be above 0");
  } else if (clamps) {
    defaults.push_back(fmt::format("{} {}", kLimit, activation.limit));
  }
  return activation;
}

std::optional<int64_t> read_top_k(const Config& config, int64_t experts) {
  std::optional<int64_t> top_k;
  for (const std::string_view key : kTopKKeys) {
    if (config.find(key).is_null()) continue;
    const int64_t value = read_count(config, key, std::min(experts, kMaxTopK),
                                     experts < kMaxTopK ? "the number of experts" : "the limit");
    if (top_k.value_or(value) != value) config.refuse(key, fmt::format("'{}' is {}", kTopKKeys[0], *top_k));
    top_k = value;
  }
  return top_k;
}

RoutingOptions read_routing(const Config& config, const Family& family, int64_t experts) {
  if (!family.markers_are_unique && !config.text("model_type")) fail_for_want_of(config, "model_type");
  const std::optional<int64_t> top_k = read_top_k(config, experts);
  if (!top_k) fail_for_want_of(config, kTopKKeys[0]);
  RoutingOptions options{family.router, *top_k};
  if (family.reads_norm_topk_prob) {
    options.router.renormalize = config.flag("norm_topk_prob").value_or(family.router.renormalize);
  }
  if (family.router.score == ScoreFunction::kSigmoid) read_groups(config, experts, options);
  return options;
}

}  // namespace blockscale
