#include "checkpoint/model/loaders.h"

#include <algorithm>
#include <array>

namespace blockscale {
namespace {

// The facts here are those of transformers 5.17 to 5.27, vLLM 0.36 and SGLang 1.0.

// transformers reads these models' numbered experts only under their published names, not those that it has in memory.
constexpr auto kRenamedModels = std::to_array<std::string_view>(
    {"deepseek_v4", "kimi_linear", "lfm2_moe", "minimax", "mistral_large4", "mixtral", "phimoe", "unlimited_ocr"});

// As Trait::kConverted, for the models that have no row among the MoE families.
constexpr auto kConvertedModels = std::to_array<std::string_view>(
    {"dinov2", "gradium_phonon", "gte", "hrm_text", "jina_embeddings_v3", "molmo2", "molmo3", "nemo_speechlm",
     "nomic_bert", "radio", "rf_detr", "sapiens2", "sarvam_moe", "tipsv2"});

// A multimodal model has two types: its own, and its language model's.
bool has_type(const Config& config, std::string_view start) {
  const std::string* own = config.document()["model_type"].string();
  return (own != nullptr && own->starts_with(start)) || config.text("model_type").value_or("").starts_with(start);
}

// What matters to a loader about a model's modules.
struct Census {
  bool has_experts = false;  // Quantized ones, as for the next two.
  bool has_nvfp4_experts = false;
  bool has_stacked_experts = false;
  bool has_plain_experts = false;  // Stored one by one.
  bool has_fp4 = false;
  bool has_converted = false;
  bool has_new_shapes = false;  // Some tensor that transformers looks for has the wrong shape for it.
};

Census take_census(const Config& config, std::span<const Module> modules) {
  const ModuleRules rules(config, modules);
  const Family* const family = family_of(config);
  const bool stacks = stack_layout(config) != nullptr;
  Census census{.has_converted = (family != nullptr && family->has(Trait::kConverted)) ||
                                 std::ranges::any_of(kConvertedModels,
                                                     [&](std::string_view type) { return has_type(config, type); })};
  const bool is_renamed =
      std::ranges::any_of(kRenamedModels, [&](std::string_view type) { return has_type(config, type); });
  for (const Module& module : modules) {
    const bool is_experts = module.kind == ModuleKind::kExperts;
    const bool is_stacked = is_experts && (stacks || module.stacked || (is_renamed && module.stacked_as_in_memory));
    // transformers takes Llama 4's stacks apart in any such model, even if they are not quantized.
    census.has_stacked_experts |= is_experts && has_type(config, "llama4");
    if (!module.is_quantized()) {
      census.has_plain_experts |= is_experts && !is_stacked && rules.is_in_language_model(module.name);
      continue;
    }
    const bool is_packed = module.format && is_fp4(*module.format);
    census.has_experts |= is_experts;
    census.has_nvfp4_experts |= is_experts && module.format == Format::kNvfp4;
    census.has_stacked_experts |= is_stacked;
    census.has_fp4 |= is_packed;
    census.has_converted |= module.converted;
    census.has_new_shapes |= is_packed && !is_stacked;
  }
  return census;
}

std::optional<std::string_view> misreading_of_compressed_tensors(const Census& census) {
  if (census.has_stacked_experts) return "reads this model's experts only as stacks, and fills them with noise";
  if (census.has_nvfp4_experts) return "drops the global scales of NVFP4 experts";
  if (census.has_plain_experts && census.has_fp4) return "fills the experts that are not quantized with noise";
  if (census.has_converted) return "rearranges some of this model's matrices as it loads, but not their scales";
  return std::nullopt;
}

}  // namespace

const StackLayout* stack_layout(const Config& config) {
  const Family* const family = family_of(config);
  return family != nullptr ? family->stacks : nullptr;
}

bool is_gpt_oss(const Config& config) { return config.text("model_type") == "gpt_oss"; }

std::optional<std::string> misreading(const Config& config, std::span<const Module> modules, Dialect dialect) {
  // No loader builds a model without knowing its type.
  if (dialect == Dialect::kGptOss || !config.text("model_type")) return std::nullopt;
  const Census census = take_census(config, modules);
  if (is_gpt_oss(config) && census.has_experts) {
    return "vLLM and SGLang pass over gpt-oss's experts in every dialect but gpt-oss's own, which is MXFP4";
  }
  if (dialect == Dialect::kModelOpt) {
    if (std::ranges::any_of(modules, &Module::has_tiles)) {
      return "ModelOpt's loaders would take the FP8 layers to have one scale each";
    }
    // transformers skips a method that it does not know, so only a wrong shape stops it.
    if (census.has_new_shapes) return std::nullopt;
    return "transformers does not know the modelopt dialect, and loads this model without its scales";
  }
  const std::optional<std::string_view> fault = misreading_of_compressed_tensors(census);
  if (!fault) return std::nullopt;
  return fmt::format("in the compressed-tensors dialect, transformers {}", *fault);
}

Dialect default_dialect(const Config& config, std::span<const Module> modules, Format format) {
  if (!config.text("model_type")) return Dialect::kModelOpt;
  if (is_gpt_oss(config) && format == Format::kMxfp4 && take_census(config, modules).has_experts) {
    return Dialect::kGptOss;
  }
  return misreading(config, modules, Dialect::kCompressedTensors) ? Dialect::kModelOpt : Dialect::kCompressedTensors;
}

}  // namespace blockscale
