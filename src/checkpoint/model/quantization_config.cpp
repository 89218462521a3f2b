#include "checkpoint/model/quantization_config.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/text.h"
#include "checkpoint/model/ignore_list.h"
#include "checkpoint/model/loaders.h"

namespace blockscale {
namespace {

Json producer() { return Json::Object{{"name", "blockscale"}, {"version", BLOCKSCALE_VERSION}}; }

Json::Object modelopt_algorithm(Format format) {
  Json::Object algorithm{{"quant_algo", scheme_name(Dialect::kModelOpt, format)}};
  if (!has_float_scales(format)) algorithm.emplace_back("group_size", block_size(format));
  return algorithm;
}

Json::Object mixed_algorithm(std::span<const Module> modules) {
  Json::Object layers;
  for (const Module& module : modules) {
    if (module.is_quantized()) layers.emplace_back(module.name, modelopt_algorithm(*module.format));
  }
  return {{"quant_algo", "MIXED_PRECISION"}, {"quantized_layers", std::move(layers)}};
}

Json config_group(Dialect dialect, Format format, Json::Array targets) {
  const bool nvfp4 = format == Format::kNvfp4;
  Json weights = Json::Object{
      {"dynamic", false}, {"num_bits", is_fp4(format) ? 4 : 8}, {"type", "float"}, {"group_size", block_size(format)}};
  Json group = Json::Object{{"targets", std::move(targets)}};
  if (dialect == Dialect::kCompressedTensors) {
    weights.set("strategy", nvfp4 ? "tensor_group" : "group");
    weights.set("symmetric", true);
    weights.set("scale_dtype", nvfp4 ? "torch.float8_e4m3fn" : "torch.uint8");
    group.set("format", scheme_name(dialect, format));
  }
  group.set("weights", std::move(weights));
  return group;
}

// compressed-tensors matches a target by a module's whole name, or as a regular expression.
Json mixed_groups(std::span<const Module> modules) {
  Json::Object groups;
  for (const Format format : kFormats) {
    std::set<std::string> targets;
    for (const Module& module : modules) {
      if (module.format != format) continue;
      std::vector<std::string> names = module.aliases;
      names.push_back(module.name);
      for (const std::string& name : names) {
        targets.insert(module.kind == ModuleKind::kExperts ? fmt::format(R"(re:{}(\..*)?$)", regex_escaped(name))
                                                           : name);
      }
    }
    if (targets.empty()) continue;
    groups.emplace_back(fmt::format("group_{}", groups.size()),
                        config_group(Dialect::kCompressedTensors, format, {targets.begin(), targets.end()}));
  }
  return groups;
}

// Empty if the modules need several schemes.
std::optional<Format> only_format(std::span<const Module> modules, Dialect dialect) {
  const auto first = std::ranges::find_if(modules, &Module::is_quantized);
  if (first == modules.end()) fail(Status::kInvalidArgument, "no module is quantized");
  // FP8's scales come in many shapes, so it never stands for a whole model.
  const bool has_fp8 = std::ranges::count(modules, Format::kFp8, &Module::format) > 0;
  if (has_fp8 && dialect != Dialect::kModelOpt) {
    fail(Status::kUnsupported, "some modules are FP8, which can be written only in the modelopt dialect");
  }
  const bool is_mixed =
      has_fp8 || std::ranges::any_of(modules, [&](const Module& module) {
        return module.format && scheme_name(dialect, *module.format) != scheme_name(dialect, *first->format);
      });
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
    section.set("format", format ? scheme_name(dialect, *format) : "mixed-precision");
    section.set("quantization_status", "compressed");
    if (!format) section.set("config_groups", mixed_groups(modules));
  }
  if (format) section.set("config_groups", Json::Object{{"group_0", config_group(dialect, *format, {"Linear"})}});
  section.set("ignore", ignored);
  const StackLayout* const own = stack_layout(config);
  const auto had_other_stacks = [&](const Module& module) {
    if (!module.is_quantized() || (own != nullptr && own->down == kUsualStacks.down)) return false;
    return (module.stacked && own == nullptr) || (module.stacked_as_in_memory && family_of(config) != nullptr);
  };
  if (std::ranges::any_of(modules, had_other_stacks)) section.set(kWereStackedKey, true);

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
