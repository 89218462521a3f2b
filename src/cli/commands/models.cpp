// blockscale models: the layers that --model names.
#include "cli/commands/models.h"

#include <fmt/format.h>

#include <cmath>

#include "harness/presets.h"

namespace blockscale::cli {
namespace {

Json as_json(const Preset& preset) {
  const MoeDesc& desc = preset.desc;
  const ExpertActivation& activation = desc.activation;
  return Json::Object{{"name", preset.name},
                      {"format", name_of(desc.format)},
                      {"experts", desc.shape.experts},
                      {"top_k", desc.shape.top_k},
                      {"hidden", desc.shape.hidden},
                      {"intermediate", desc.shape.intermediate},
                      {"has_bias", desc.has_bias},
                      {"activation_function", name_of(activation.function)},
                      {"swiglu_alpha", double{activation.alpha}},
                      {"swiglu_limit", std::isfinite(activation.limit) ? Json(double{activation.limit}) : Json()},
                      {"swiglu_up_offset", double{activation.up_offset}},
                      {"gated", activation.gated},
                      {"clamp_after", activation.clamps_after},
                      {"weights_on_input", activation.weighs_input},
                      {"situ_beta", double{activation.situ_beta}},
                      {"situ_linear_beta", double{activation.situ_linear_beta}}};
}

}  // namespace

ExitStatus models(const ModelsOptions& options) {
  static constexpr std::string_view kRow = "{:<17} {:>7} {:>5} {:>6} {:>12}  {:<6}  {}\n";
  if (!options.json) fmt::print(kRow, "model", "experts", "top-k", "hidden", "intermediate", "format", "activation");
  Json::Array entries;
  for (const std::string& name : preset_names()) {
    const Preset& preset = find_preset(name);
    const MoeShape& shape = preset.desc.shape;
    entries.push_back(as_json(preset));
    if (!options.json)
      fmt::print(kRow, name, shape.experts, shape.top_k, shape.hidden, shape.intermediate, name_of(preset.desc.format),
                 name_of(preset.desc.activation.function));
  }
  if (options.json) print_json(Json::Object{{"models", entries}});
  return kDone;
}

}  // namespace blockscale::cli
