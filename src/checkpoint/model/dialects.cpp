#include "checkpoint/model/dialects.h"

#include <algorithm>
#include <cctype>

#include "checkpoint/files/json_file.h"

namespace blockscale {
namespace {

struct Scheme {
  Dialect dialect;
  std::string_view name;  // ModelOpt's quant_algo, or compressed-tensors' format.
  EnumSet<Format> formats;
};

constexpr EnumSet kMxfp8{Format::kMxfp8E4m3, Format::kMxfp8E5m2};

// We write each format's first row. Those are weight-only where there is a choice, since we calibrate no activations.
constexpr std::array kSchemes{
    Scheme{Dialect::kModelOpt, "W4A16_NVFP4", {Format::kNvfp4}},
    Scheme{Dialect::kModelOpt, "NVFP4", {Format::kNvfp4}},
    Scheme{Dialect::kModelOpt, "W4A8_NVFP4_FP8", {Format::kNvfp4}},
    // These two add tensors, which are refused weight by weight.
    Scheme{Dialect::kModelOpt, "NVFP4_AWQ", {Format::kNvfp4}},
    Scheme{Dialect::kModelOpt, "NVFP4_SVD", {Format::kNvfp4}},
    Scheme{Dialect::kModelOpt, "W4A16_MXFP4", {Format::kMxfp4}},
    Scheme{Dialect::kModelOpt, "MXFP4", {Format::kMxfp4}},
    Scheme{Dialect::kModelOpt, "W4A8_MXFP4_FP8", {Format::kMxfp4}},
    Scheme{Dialect::kModelOpt, "MXFP8", kMxfp8},
    Scheme{Dialect::kModelOpt, "MIXED_PRECISION", {}},
    Scheme{Dialect::kCompressedTensors, "nvfp4-pack-quantized", {Format::kNvfp4}},
    Scheme{Dialect::kCompressedTensors, "mxfp4-pack-quantized", {Format::kMxfp4}},
    Scheme{Dialect::kCompressedTensors, "mxfp8-quantized", kMxfp8},
    Scheme{Dialect::kCompressedTensors, "mixed-precision", {}},
};

constexpr std::array<std::string_view, 2> kQuantizationKeys{"quantization_config", "compression_config"};
constexpr std::string_view kExpertTypeKey = "expert_dtype";

bool equal_but_for_case(std::string_view a, std::string_view b) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::equal(a, b, {}, lower, lower);
}

Exclusions read_exclusions(const Config& section) {
  Exclusions excluded{section.source()};
  for (const std::string_view key : {"ignore", "exclude_modules", "exclude"}) {
    const Json::Array* items = section.find(key).array();
    if (items == nullptr) continue;
    for (const Json& item : *items) {
      const std::string* text = item.string();
      if (text == nullptr || text->starts_with("re:")) continue;
      if (text->find('*') == std::string::npos) {
        excluded.names.insert(*text);
      } else {
        excluded.wildcards.push_back(*text);
      }
    }
  }
  return excluded;
}

Declaration read_scheme(const Config& section, Dialect dialect, std::string_view key) {
  const std::string name = section.text(key).value_or("");
  for (const Scheme& scheme : kSchemes) {
    if (scheme.dialect == dialect && equal_but_for_case(scheme.name, name)) {
      return {dialect, scheme.formats, fmt::format("{} says '{}' is {}", section.source(), key, name),
              read_exclusions(section)};
    }
  }
  section.refuse(key, fmt::format("the only {} schemes that can be read are NVFP4, MXFP4 and MXFP8", name_of(dialect)),
                 Status::kUnsupported);
}

void check_group_size(const Config& section, const Declaration& declaration) {
  const std::optional<int64_t> size = section.integer("group_size");
  for (const Format format : kFormats) {
    if (size && declaration.formats.contains(format) && *size != block_size(format)) {
      section.refuse("group_size", fmt::format("{} has blocks of {}", name_of(format), block_size(format)));
    }
  }
}

Declaration read_modelopt(const Config& section) {
  Declaration declaration = read_scheme(section, Dialect::kModelOpt, "quant_algo");
  check_group_size(section, declaration);
  return declaration;
}

Declaration read_compressed_tensors(const Config& section) {
  Declaration declaration = read_scheme(section, Dialect::kCompressedTensors, "format");
  if (const auto* transforms = section.find("transform_config").object(); transforms && !transforms->empty()) {
    section.refuse("transform_config", "rotated weights are not supported", Status::kUnsupported);
  }
  if (const Json::Object* groups = section.find("config_groups").object()) {
    // Each of several groups may have its own format, whatever the top says.
    if (groups->size() > 1) declaration.formats = {};
    for (const auto& [name, group] : *groups) check_group_size(Config(group["weights"], section.source()), declaration);
  }
  return declaration;
}

Declaration read_quark(const Config& section) {
  const Config weight(section.find("global_quant_config")["weight"], section.source());
  for (const auto& [key, only] : Json::Object{{"dtype", "fp4"}, {"group_size", 32}, {"scale_format", "e8m0"}}) {
    if (weight.find(key) != only)
      weight.refuse(key, "the only quark scheme that can be read is MXFP4", Status::kUnsupported);
  }
  // A rotation that is left to run time need not have a tensor.
  const std::string algorithms = section.find("algo_config").dump();
  if (algorithms.find("rotation") != std::string::npos || algorithms.find("quarot") != std::string::npos) {
    section.refuse("algo_config", "rotated weights are not supported", Status::kUnsupported);
  }
  return {
      Dialect::kQuark, {Format::kMxfp4}, section.source() + " says 'quant_method' is quark", read_exclusions(section)};
}

Declaration read_section(const Config& config, const Config& section) {
  const std::string method = section.text("quant_method").value_or("");
  if (method.starts_with("modelopt") || (method.empty() && section.text("quant_algo"))) return read_modelopt(section);
  if (method == "compressed-tensors" || method == "compressed_tensors") return read_compressed_tensors(section);
  if (method == "quark") return read_quark(section);
  if (method == "torchao") return {Dialect::kTorchao, {}, section.source() + " says 'quant_method' is torchao"};
  if (method == "fp8" && config.text(kExpertTypeKey) == "fp4") {
    return {Dialect::kDeepSeek, {Format::kMxfp4, Format::kMxfp8E4m3}, section.source() + " says 'expert_dtype' is fp4"};
  }
  if (method == "mxfp4")
    return {Dialect::kGptOss, {Format::kMxfp4}, section.source() + " says 'quant_method' is mxfp4"};
  section.refuse(
      "quant_method",
      "the dialects that can be read are modelopt, compressed-tensors, mxfp4 (gpt-oss), quark, torchao, and fp8 with "
      "FP4 experts (DeepSeek-V4)",
      Status::kUnsupported);
}

std::string_view scheme_name(Dialect dialect, Format format) {
  for (const Scheme& scheme : kSchemes) {
    if (scheme.dialect == dialect && scheme.formats.contains(format)) return scheme.name;
  }
  fail(Status::kUnsupported, "{} cannot be written in the {} dialect", name_of(format), name_of(dialect));
}

Json producer() { return Json::Object{{"name", "blockscale"}, {"version", BLOCKSCALE_VERSION}}; }

}  // namespace

std::vector<Declaration> read_declarations(const Config& config, const Shards& shards) {
  std::vector<Declaration> declarations;
  for (const std::string_view key : kQuantizationKeys) {
    const Json& section = config.find(key);
    if (section.is_null() || section == Json(Json::Object{})) continue;
    if (section.object() == nullptr) config.refuse(key, "must be an object");
    declarations.push_back(read_section(config, Config(section, config.source())));
  }
  if (const std::filesystem::path path = shards.folder() / kModelOptConfigName;
      !config.is_embedded() && is_listed(path)) {
    const Json document = read_json_file(path);
    const Json& nested = document["quantization"];
    declarations.push_back(read_modelopt(Config(nested.is_null() ? document : nested, path.string())));
  }
  return declarations;
}

const Spelling& spelling_for(Dialect dialect, Format format) {
  return kSpellings[dialect == Dialect::kCompressedTensors && is_fp4(format) ? 0 : 1];
}

Recipe recipe_for(Dialect dialect, Format format, DType weights) {
  if (dialect == Dialect::kModelOpt) return format == Format::kNvfp4 ? Recipe::kModelOpt : Recipe::kMxRceil;
  if (format != Format::kNvfp4) return Recipe::kMxEven175;
  return weights == DType::kBf16 ? Recipe::kCompressedTensorsBf16 : Recipe::kCompressedTensors;
}

Json quantization_config(Dialect dialect, Format format, std::span<const std::string> ignored) {
  const bool nvfp4 = format == Format::kNvfp4;
  const std::string_view scheme = scheme_name(dialect, format);
  Json weights = Json::Object{
      {"dynamic", false}, {"num_bits", is_fp4(format) ? 4 : 8}, {"type", "float"}, {"group_size", block_size(format)}};
  Json group = Json::Object{{"targets", Json::Array{"Linear"}}};
  Json config = Json::Object{{"quant_method", name_of(dialect)}};
  if (dialect == Dialect::kModelOpt) {
    config.set("quant_algo", scheme);
    config.set("group_size", block_size(format));
    config.set("producer", producer());
  } else {
    weights.set("strategy", nvfp4 ? "tensor_group" : "group");
    weights.set("symmetric", true);
    weights.set("scale_dtype", nvfp4 ? "torch.float8_e4m3fn" : "torch.uint8");
    group.set("format", scheme);
    config.set("format", scheme);
    config.set("quantization_status", "compressed");
  }
  group.set("weights", std::move(weights));
  config.set("config_groups", Json::Object{{"group_0", std::move(group)}});
  config.set("ignore", Json::Array(ignored.begin(), ignored.end()));
  return config;
}

Json modelopt_config(Format format, std::span<const std::string> ignored) {
  return Json::Object{{"producer", producer()},
                      {"quantization", Json::Object{{"quant_algo", scheme_name(Dialect::kModelOpt, format)},
                                                    {"kv_cache_quant_algo", nullptr},
                                                    {"group_size", block_size(format)},
                                                    {"exclude_modules", Json::Array(ignored.begin(), ignored.end())}}}};
}

Json without_quantization(Json config) {
  if (config[kExpertTypeKey] == Json("fp4")) config.erase(kExpertTypeKey);
  Json text = config["text_config"];
  for (const std::string_view key : kQuantizationKeys) {
    config.erase(key);
    if (text.object() != nullptr) text.erase(key);
  }
  if (text.object() != nullptr) config.set("text_config", std::move(text));
  return config;
}

}  // namespace blockscale
