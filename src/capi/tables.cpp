// The library's tables as JSON, so that no binding has to type them again.
#include <algorithm>

#include "arch/targets.h"
#include "base/json.h"
#include "base/text.h"
#include "capi/boundary.h"
#include "checkpoint/model/dialects.h"
#include "checkpoint/model/families.h"
#include "formats/layer.h"
#include "kernels/first_use.h"
#include "kernels/kernel.h"

using namespace blockscale;
using namespace blockscale::capi;

namespace {

template <class Rows, class Describe>
Json::Array table(const Rows& rows, Describe describe) {
  Json::Array result;
  for (const auto& row : rows) result.emplace_back(describe(row));
  return result;
}

std::string_view scale_name(ScaleType type) {
  switch (type) {
    case ScaleType::kE8m0: return "e8m0";
    case ScaleType::kE4m3: return "e4m3";
    case ScaleType::kF32: return "f32";
  }
  return "unknown";
}

template <class Enum>
Json::Object describe_choice(Enum choice) {
  return {{"name", name_of(choice)}, {"value", static_cast<int>(choice)}};
}

Json::Object describe_format(Format format) {
  const FormatInfo info = info_of(format);
  return {{"name", info.name},
          {"value", static_cast<int>(format)},
          {"element", fmt::format("e{}m{}", info.element.exponent_bits, info.element.mantissa_bits)},
          {"bits", info.bits()},
          {"block_rows", info.block_rows},
          {"block_cols", info.block_cols},
          {"scale_type", scale_name(info.scale_type)},
          {"has_global_scale", info.has_global_scale},
          {"usual_recipe", has_float_scales(format) ? Json() : Json(name_of(usual_recipe(format)))}};
}

Json::Object describe_recipe(Recipe recipe) {
  return {{"name", name_of(recipe)},
          {"value", static_cast<int>(recipe)},
          {"scale_type", scale_name(info_of(recipe).scale_type)},
          {"global_scale_divides", global_scale_divides(recipe)}};
}

Json::Object describe_router(const RouterPreset& preset) {
  return {{"name", preset.name},
          {"value", static_cast<int>(preset.kind)},
          {"score", name_of(preset.router.score)},
          {"renormalize", preset.router.renormalize}};
}

bool suits_on_gpu(InputQuant quant, Format weights) {
  return quant == InputQuant::kInt8 ? weights == Format::kNvfp4 : suits(quant, weights);
}

Json::Object describe_input_quant(InputQuant quant) {
  Json::Array weights;
  Json::Array gpu_weights;
  for (const Format format : kWeightFormats) {
    if (suits(quant, format)) weights.emplace_back(name_of(format));
    if (suits_on_gpu(quant, format)) gpu_weights.emplace_back(name_of(format));
  }
  return {{"name", name_of(quant)},
          {"value", static_cast<int>(quant)},
          {"block_scaled", is_block_scaled(quant)},
          {"weights", std::move(weights)},
          {"gpu_weights", std::move(gpu_weights)}};
}

Json::Object describe_function(const ActivationInfo& info) {
  Json::Array names;
  for (const std::string_view name : info.config_names) {
    if (!name.empty()) names.emplace_back(name);
  }
  return {{"name", info.name}, {"value", static_cast<int>(info.function)}, {"config_names", std::move(names)}};
}

Json::Object describe_arch(const Arch& arch) {
  const Device device = nominal_device(*serving_arch(arch.sm));
  const auto any_kernel = [&](auto holds) {
    return std::ranges::any_of(kernel_files(), [&](const KernelFile& file) {
      return has_target(file.built_targets, device.arch->target) && std::ranges::any_of(file.kernels(), holds);
    });
  };
  return {
      {"sm", arch.sm},
      {"target", arch.target},
      {"has_first_use_test", any_kernel([&](const Kernel& kernel) { return needs_first_use_test(kernel, device); })},
      {"reads_tiled_scales", any_kernel(&Kernel::reads_tiled_scales)}};
}

Json::Object describe_scheme(const Scheme& scheme) {
  Json::Array formats;
  for (const Format format : kFormats) {
    if (scheme.formats.contains(format)) formats.emplace_back(name_of(format));
  }
  return {{"dialect", name_of(scheme.dialect)},
          {"name", scheme.name},
          {"adds_tensors", scheme.adds_tensors},
          {"formats", std::move(formats)}};
}

Json::Object describe_writing(Dialect dialect, Format format) {
  const Spelling& spelling = spelling_for(dialect, format);
  // gpt-oss's tensors are no module's own, so their names are suffixes to a stack's.
  const auto name = [&](std::string_view suffix) {
    return fmt::format("{}{}", dialect == Dialect::kGptOss ? "" : "weight", suffix);
  };
  const Shape shape = global_scale_shape(dialect);
  return {{"scheme", scheme_name(dialect, format)},
          {"recipe", name_of(recipe_for(dialect, format, DType::kF32))},
          {"recipe_for_bf16", name_of(recipe_for(dialect, format, DType::kBf16))},
          {"codes", name(spelling.codes)},
          {"scales", name(spelling.scales)},
          {"global_scale", has_global_scale(format) ? Json(name(spelling.global_scale)) : Json()},
          {"global_scale_divides", has_global_scale(format) && spelling.global_scale_divides},
          {"global_scale_shape", Json::Array(shape.begin(), shape.end())}};
}

Json::Object describe_dialect(Dialect dialect) {
  Json::Object formats;
  for (const Format format : kFormats) {
    const auto holds = [&](const Scheme& row) { return row.dialect == dialect && row.formats.contains(format); };
    if (std::ranges::any_of(kSchemes, holds)) formats.emplace_back(name_of(format), describe_writing(dialect, format));
  }
  return {{"name", name_of(dialect)}, {"formats", std::move(formats)}};
}

Json::Array stack_names(const Family& family) {
  Json::Array names;
  for (const StackLayout* layout : {family.stacks, family.shared_stacks}) {
    if (layout != nullptr) names.emplace_back(layout->down);
  }
  return names;
}

Json::Object describe_family(const Family& family) {
  const std::vector<std::string_view> types = split(family.model_types, ' ');
  const char* const runs = family.router ? "layer" : "experts";
  return {{"model_types", Json::Array(types.begin(), types.end())},
          {"runs", family.has(Trait::kOwnExperts) ? "gemms" : runs},
          {"down_stacks", stack_names(family)}};
}

Json::Array carried_tensors() {
  Json::Array names(kActivationScales.begin(), kActivationScales.end());
  names.insert(names.end(), kCacheScales.begin(), kCacheScales.end());
  return names;
}

Json::Object all_tables() {
  return {{"formats", table(kWeightFormats, describe_format)},
          {"recipes", table(kRecipes, describe_recipe)},
          {"routers", table(kRouterPresets, describe_router)},
          {"score_functions", table(kScoreFunctions, describe_choice<ScoreFunction>)},
          {"group_scores", table(kGroupScores, describe_choice<GroupScore>)},
          {"activations", table(kInputQuants, describe_input_quant)},
          {"activation_functions", table(kActivationFunctions, describe_function)},
          {"architectures", table(kArchs, describe_arch)},
          {"dialects", table(kWrittenDialects, describe_dialect)},
          {"schemes", table(kSchemes, describe_scheme)},
          {"families", table(families(), describe_family)},
          {"carried_tensors", carried_tensors()}};
}

}  // namespace

blockscale_status blockscale_tables(const char** json) {
  return guard([&] {
    static const std::string kText = Json(all_tables()).dump();
    required(json, "json") = kText.c_str();
  });
}
