#include "checkpoint/model/module_rules.h"

#include <algorithm>

#include "checkpoint/model/loaders.h"
#include "checkpoint/model/module_names.h"

namespace blockscale {
namespace {

// A module is left alone if its own name is one of these: routers, embeddings, heads, and what engines keep plain.
constexpr auto kKeptNames =
    std::to_array<std::string_view>({"gate", "shared_expert_gate", "ffn_gate_inp", "wte", "wpe", "shared", "token_embd",
                                     "pos_emb", "rel_pos_emb", "head", "output", "score", "classifier", "eh_proj"});

// Towers have all sorts of names, but in a multimodal model the language model's layers have one of these words in
// theirs, or else one of the usual names of a model that has nothing else.
constexpr auto kLanguageWords = std::to_array<std::string_view>({"language", "text", "llm", "decoder"});
constexpr auto kLanguageLayers = std::to_array<std::string_view>(
    {"layers", "model.layers", "model.model.layers", "git.encoder.layer", "model.encoder.layers", "backbone.layers",
     "transformer.h", "transformer.encoder.layers", "model.transformer.blocks"});

constexpr auto kConv1dModels =
    std::to_array<std::string_view>({"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder"});
constexpr auto kConv1dNames = std::to_array<std::string_view>({"c_attn", "q_attn", "c_proj", "c_fc"});

// Engines load sibling layers that read the same input as one matrix, and give it the largest of their global scales.
// Each new family fuses new names, so all siblings with the same K share a scale, but for these, which read another
// layer's output.
constexpr auto kUnfusedNames = std::to_array<std::string_view>(
    {"o_proj", "out_proj", "down_proj", "c_proj", "o_a_proj", "o_b_proj", "q_b_proj", "kv_b_proj", "wq_b", "wkv_b",
     "wo", "wo_a", "wo_b", "w2", "fc2", "o", "dense", "dense_4h_to_h"});

bool is_among(std::string_view name, std::span<const std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

}  // namespace

std::optional<std::string_view> word_in(std::string_view name, std::span<const std::string_view> words) {
  const auto found =
      std::ranges::find_if(words, [&](std::string_view word) { return name.find(word) != std::string_view::npos; });
  return found == words.end() ? std::nullopt : std::optional(*found);
}

bool is_multimodal(const Config& config) {
  return !config.document()["vision_config"].is_null() || !config.document()["audio_config"].is_null();
}

ModuleRules::ModuleRules(const Config& config, std::span<const Module> modules)
    : model_type_(config.text("model_type").value_or("")), has_towers_(is_multimodal(config)) {
  // DeepSeek numbers its draft layers after the model's own.
  if (config.integer("num_nextn_predict_layers").value_or(0) > 0) {
    first_draft_layer_ = config.integer("num_hidden_layers");
  }
  has_layers_ = !model_type_.empty() &&
                std::ranges::any_of(modules, [](const Module& module) { return layer_part(module.name).has_value(); });
}

bool ModuleRules::is_in_language_model(std::string_view name) const {
  const std::optional<NumberedPart> layer = layer_part(name);
  if (word_in(name, kTowerWords)) return false;
  if (!layer) return true;
  if (has_towers_ && !word_in(layer->before, kLanguageWords) && !is_among(layer->before, kLanguageLayers)) return false;
  return !first_draft_layer_ || layer->number < *first_draft_layer_;
}

bool ModuleRules::is_conv1d(std::string_view name) const {
  return is_among(model_type_, kConv1dModels) && is_among(own_name(name), kConv1dNames);
}

bool ModuleRules::is_kept(std::string_view name) const {
  // A matrix outside the numbered layers is an embedding, a head or a projector, whatever its family calls it.
  const std::optional<NumberedPart> layer = layer_part(name);
  if (has_layers_ && !layer) return true;
  // What comes before a layer's number names the whole model, as in "roberta_prelayernorm".
  const std::string_view inside = has_layers_ ? layer->after : name;
  return !is_in_language_model(name) || word_in(inside, kKeptWords) || is_among(own_name(name), kKeptNames) ||
         name.find(".gate.") != std::string_view::npos || is_conv1d(name);
}

bool ModuleRules::is_kept(const Module& module) const {
  return module.ignored || module.kind == ModuleKind::kOther || is_kept(module.name) ||
         std::ranges::any_of(module.aliases, [&](const std::string& alias) { return is_kept(alias); });
}

std::string ModuleRules::scale_group(std::string_view name, int64_t inputs) const {
  const std::string_view own = own_name(name);
  std::string_view parent = parent_name(name);
  // The first Qwen calls its gate w2. A numbered layer is one step of a sequence.
  const bool is_alone = (is_among(own, kUnfusedNames) && !(model_type_ == "qwen" && own == "w2")) || layer_part(own);
  if (is_alone) return std::string(name);
  // transformers nests a part of Kimi's fused projection.
  if (own_name(parent) == "forget_gate") parent = parent_name(parent);
  return fmt::format("{}:{}", parent, inputs);
}

QuantizationPlan plan_quantization(const Config& config, std::span<Module> modules, Format format,
                                   std::optional<Dialect> dialect) {
  const ModuleRules rules(config, modules);
  const bool adds = std::ranges::any_of(modules, &Module::is_quantized);
  QuantizationPlan plan;
  for (Module& module : modules) {
    std::optional<Kept>& kept = plan.kept.emplace_back();
    if (module.is_quantized() || rules.is_kept(module)) {
      kept = Kept::kByRule;
    } else if (std::ranges::any_of(module.inputs, [&](int64_t k) { return k % block_size(format) != 0; })) {
      kept = Kept::kByBlock;
    } else {
      module.format = format;
    }
  }
  plan.dialect = dialect ? *dialect : default_dialect(config, modules, format);
  if (adds && plan.dialect == Dialect::kGptOss) {
    if (dialect) fail(Status::kInvalidArgument, "dialect is 'gpt-oss', but some of the model is already quantized");
    plan.dialect = Dialect::kModelOpt;
  }
  scheme_name(plan.dialect, format);  // This fails if the dialect cannot hold the format.
  if (plan.dialect != Dialect::kGptOss) return plan;

  if (!is_gpt_oss(config)) {
    fail(Status::kInvalidArgument, "dialect is 'gpt-oss', but the model is {}",
         config.text("model_type").value_or("of no known type"));
  }
  for (size_t i = 0; i < modules.size(); ++i) {
    if (!modules[i].format || modules[i].kind == ModuleKind::kExperts) continue;
    modules[i].format.reset();
    plan.kept[i] = Kept::kByDialect;
  }
  return plan;
}

}  // namespace blockscale
