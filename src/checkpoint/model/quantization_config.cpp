#include "checkpoint/model/quantization_config.h"

#include <algorithm>
#include <utility>

#include "checkpoint/model/ignore_list.h"
#include "checkpoint/model/loaders.h"

namespace blockscale {
namespace {

Json producer() { return Json::Object{{"name", "blockscale"}, {"version", BLOCKSCALE_VERSION}}; }

Json::Object modelopt_algorithm(Format format) {
  return {{"quant_algo", scheme_name(Dialect::kModelOpt, format)}, {"group_size", block_size(format)}};
}

Json::Object mixed_algorithm(std::span<const Module> modules) {
  Json::Object layers;
  for (const Module& module : modules) {
    if (!module.is_quantized()) continue;
    layers.emplace_back(module.name,
                        module.format ? modelopt_algorithm(*module.format) : Json::Object{{"quant_algo", "FP8"}});
  }
  return {{"quant_algo", "MIXED_PRECISION"}, {"quantized_layers", std::move(layers)}};
}

Json config_groups(Dialect dialect, Format format) {
  const bool nvfp4 = format == Format::kNvfp4;
  Json weights = Json::Object{
      {"dynamic", false}, {"num_bits", is_fp4(format) ? 4 : 8}, {"type", "float"}, {"group_size", block_size(format)}};
  Json group = Json::Object{{"targets", Json::Array{"Linear"}}};
  if (dialect == Dialect::kCompressedTensors) {
    weights.set("strategy", nvfp4 ? "tensor_group" : "group");
    weights.set("symmetric", true);
    weights.set("scale_dtype", nvfp4 ? "torch.float8_e4m3fn" : "torch.uint8");
    group.set("format", scheme_name(dialect, format));
  }
  group.set("weights", std::move(weights));
  return Json::Object{{"group_0", std::move(group)}};
}

// Empty if the modules need several schemes.
std::optional<Format> only_format(std::span<const Module> modules, Dialect dialect) {
  const auto first = std::ranges::find_if(modules, &Module::is_quantized);
  if (first == modules.end()) fail(Status::kInvalidArgument, "no module is quantized");
  const bool is_mixed = std::ranges::any_of(modules, [&](const Module& module) {
    return module.is_fp8 || (module.format && first->format &&
                             scheme_name(dialect, *module.format) != scheme_name(dialect, *first->format));
  });
  if (is_mixed && dialect != Dialect::kModelOpt) {
    fail(Status::kUnsupported, "the modules differ in format, which can be written only in the modelopt dialect");
  }
  return is_mixed ? std::nullopt : first->format;
}

}  // namespace

QuantizationConfig quantization_config(const Config& config, std::span<const Module> modules, Dialect dialect,
                                       bool is_named) {
  const std::optional<Format> format = only_format(modules, dialect);
  const std::vector<std::string> names = ignore_list(config, modules, dialect);
  const Json ignored = Json::Array(names.begin(), names.end());
  if (dialect == Dialect::kGptOss) {
    return {Json::Object{{"quant_method", scheme_name(dialect, *format)}, {"modules_to_not_convert", ignored}}};
  }

  QuantizationConfig result{Json::Object{{"quant_method", name_of(dialect)}}};
  Json& section = result.section;
  if (dialect == Dialect::kModelOpt) {
    Json::Object algorithm = format ? modelopt_algorithm(*format) : mixed_algorithm(modules);
    for (const auto& [key, value] : algorithm) section.set(key, value);
    section.set("producer", producer());
    algorithm.emplace_back("kv_cache_quant_algo", nullptr);
    algorithm.emplace_back("exclude_modules", ignored);
    result.modelopt = Json::Object{{"producer", producer()}, {"quantization", std::move(algorithm)}};
  } else {
    section.set("format", scheme_name(dialect, *format));
    section.set("quantization_status", "compressed");
  }
  if (format) section.set("config_groups", config_groups(dialect, *format));
  section.set("ignore", ignored);
  const auto is_stacked = [](const Module& module) { return module.is_quantized() && module.stacked; };
  if (!stack_layout(config) && std::ranges::any_of(modules, is_stacked)) section.set(kUnknownStacksKey, true);

  const std::optional<std::string> fault = misreading(config, modules, dialect);
  if (fault && is_named) {
    result.warning = *fault + "; load it with blockscale.from_pretrained, or leave the dialect to its default";
  } else if (fault) {
    // transformers passes over a method that it does not know, and SGLang guesses a missing one. All stop at a null.
    section.set("quant_method", nullptr);
    result.note = fmt::format("quant_method is null so that other loaders refuse this model, since {}", *fault);
    section.set("note", *result.note);
  }
  return result;
}

}  // namespace blockscale
