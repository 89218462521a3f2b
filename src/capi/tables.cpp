// The library's tables as JSON, so that no binding has to type them again.
#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "capi/boundary.h"
#include "formats/layer.h"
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
  }
  return "unknown";
}

std::string_view score_name(ScoreFunction score) {
  switch (score) {
    case ScoreFunction::kSoftmax: return "softmax";
    case ScoreFunction::kSigmoid: return "sigmoid";
  }
  return "unknown";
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
          {"usual_recipe", name_of(usual_recipe(format))}};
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
          {"score", score_name(preset.router.score)},
          {"renormalize", preset.router.renormalize}};
}

Json::Object describe_input_quant(InputQuant quant) {
  return {{"name", name_of(quant)}, {"value", static_cast<int>(quant)}, {"block_scaled", is_block_scaled(quant)}};
}

Json::Object describe_function(const ActivationInfo& info) {
  Json::Array names;
  for (const std::string_view name : info.config_names) {
    if (!name.empty()) names.emplace_back(name);
  }
  return {{"name", info.name}, {"value", static_cast<int>(info.function)}, {"config_names", std::move(names)}};
}

Json::Object describe_arch(const Arch& arch) {
  const bool tests_at_first_use = std::ranges::any_of(kernel_files(), [&](const KernelFile& file) {
    return std::ranges::count(split(file.built_targets, ' '), arch.target) > 0 &&
           std::ranges::any_of(file.kernels(), [](const Kernel& kernel) { return kernel.needs.first_use_test; });
  });
  return {{"sm", arch.sm}, {"target", arch.target}, {"has_first_use_test", tests_at_first_use}};
}

Json::Object all_tables() {
  return {{"formats", table(kFormats, describe_format)},
          {"recipes", table(kRecipes, describe_recipe)},
          {"routers", table(kRouterPresets, describe_router)},
          {"activations", table(kInputQuants, describe_input_quant)},
          {"activation_functions", table(kActivationFunctions, describe_function)},
          {"architectures", table(kArchs, describe_arch)}};
}

}  // namespace

blockscale_status blockscale_tables(const char** json) {
  return guard([&] {
    static const std::string kText = Json(all_tables()).dump();
    required(json, "json") = kText.c_str();
  });
}
