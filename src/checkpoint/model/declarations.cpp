#include "checkpoint/model/declarations.h"

#include <algorithm>
#include <cctype>

#include "base/limits.h"
#include "checkpoint/files/json_file.h"
#include "checkpoint/model/quantization_config.h"
#include "checkpoint/model/weight.h"

namespace blockscale {
namespace {

constexpr std::string_view kNibblesKey = "swap_weight_nibbles";
constexpr std::string_view kScaleLayoutKey = "checkpoint_weight_scale_layout";
constexpr std::string_view kComfyKey = "_quantization_metadata";
constexpr std::string_view kModelOptKey = "quantization_config";

// The keys of a quantization config that we act on, or that cannot change what a weight's tensors mean: they tell how
// it was made, which modules were chosen, or how to quantize activations and the KV cache.
constexpr auto kKnownKeys = std::to_array<std::string_view>(
    {// Any dialect's.
     "quant_method", "producer", "version", "note", kWereStackedKey, "group_size", "ignore", "ignored_layers",
     "exclude", "exclude_modules", "modules_to_not_convert", "packed_modules_mapping", "dequantize",
     // ModelOpt's. The last two come with tensors, which are refused weight by weight.
     "quantization", "quant_algo", "moe_quant_algo", "quant_library", "quantized_layers", "modelopt_quant_config",
     "pre_quant_scale", "lora_rank",
     // compressed-tensors'.
     "format", "config_groups", "quantization_status", "global_compression_ratio", "sparsity_config",
     "transform_config", "run_compressed", "use_optimized_inference",
     // Those of a group in "config_groups", and of its weights.
     "targets", "weights", "input_activations", "output_activations", "num_bits", "type", "symmetric", "strategy",
     "block_structure", "dynamic", "actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs",
     // Quark's.
     "algo_config", "export", "global_quant_config", "layer_quant_config", "layer_type_quant_config", "quant_mode",
     "softmax_quant_spec",
     // torchao's.
     "quant_type", "quant_type_kwargs", "include_input_output_embeddings", "untie_embedding_weights",
     // DeepSeek's.
     "activation_scheme", "fmt", "scale_fmt", "weight_block_size", "expert_dtype"});

bool is_off(const Json& value) {
  return value.is_null() || value == Json(false) || value == Json(Json::Array{}) || value == Json(Json::Object{});
}

// The order of bytes is read only at the top of a quantization config.
void refuse_unknown_keys(const Config& section, bool is_top = false) {
  if (!section.exists()) return;
  for (const auto& [key, value] : *section.document().object()) {
    if (is_top && (key == kNibblesKey || key == kScaleLayoutKey)) continue;
    if (is_off(value) || key.starts_with("kv_cache") || std::ranges::count(kKnownKeys, key) > 0) continue;
    section.refuse(key, "that option of a quantization config is not supported, and could change what the weights mean",
                   Status::kUnsupported);
  }
  for (const std::string_view key : {"config_groups", "quantized_layers"}) {
    const Json::Object* entries = section.find(key).object();
    if (entries == nullptr) continue;
    for (const auto& [name, entry] : *entries) {
      for (const Json* part : {&entry, &entry["weights"]}) {
        if (part->object() != nullptr) refuse_unknown_keys(Config(*part, section.source()));
      }
    }
  }
}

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
      if (text == nullptr) continue;
      if (text->starts_with("re:")) {
        excluded.regexes.push_back(text->substr(3));
      } else if (text->find('*') == std::string::npos) {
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
  section.refuse(key,
                 fmt::format("the only {} schemes that can be read are NVFP4, MXFP4, MXFP8 and FP8", name_of(dialect)),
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

// SGLang's diffusion loader reads these two keys. Its defaults have changed, so one is not enough.
void read_byte_order(const Config& section, Declaration& declaration) {
  const bool names_layout = !is_off(section.find(kScaleLayoutKey));
  const std::string layout = names_layout ? *section.text(kScaleLayoutKey) : "linear";
  if (layout != "linear" && layout != "swizzled") {
    section.refuse(kScaleLayoutKey, R"(only "linear" and "swizzled" are supported)", Status::kUnsupported);
  }
  const std::optional<bool> swaps = section.flag(kNibblesKey);
  if (names_layout && swaps) {
    declaration.byte_order = ByteOrder::kGiven;
    declaration.high_nibble_first = *swaps;
    if (layout == "swizzled") declaration.scale_layout = ScaleLayout::kTiled128x4;
  } else if (swaps == true || layout == "swizzled") {
    section.refuse(swaps ? kNibblesKey : kScaleLayoutKey,
                   fmt::format("the layout is settled only with '{}' beside it", swaps ? kScaleLayoutKey : kNibblesKey),
                   Status::kUnsupported);
  }
}

ScaleTile read_tile(const Config& section, std::string_view key) {
  const Json::Array* sides = section.find(key).array();
  const auto is_side = [](const Json& side) {
    return side.integer() != nullptr && *side.integer() >= 1 && *side.integer() <= kMaxDimension;
  };
  if (sides == nullptr || sides->size() != 2 || !std::ranges::all_of(*sides, is_side)) {
    section.refuse(key, "must be a tile's rows and columns");
  }
  return {*sides->front().integer(), *sides->back().integer()};
}

std::vector<ScaleTile> read_tiles(const Config& section) {
  std::vector<ScaleTile> tiles;
  if (!section.find("weight_block_size").is_null()) tiles.push_back(read_tile(section, "weight_block_size"));
  const Json::Object* const groups = section.find("config_groups").object();
  if (groups == nullptr) return tiles;
  for (const auto& [name, group] : *groups) {
    if (group["weights"].object() == nullptr || group["weights"]["num_bits"] != Json(8)) continue;
    const Config weights(group["weights"], section.source());
    if (!weights.find("block_structure").is_null()) tiles.push_back(read_tile(weights, "block_structure"));
    if (const int64_t size = weights.integer("group_size").value_or(0); size > 0) tiles.push_back({1, size});
  }
  return tiles;
}

Declaration read_modelopt(const Config& section) {
  Declaration declaration = read_scheme(section, Dialect::kModelOpt, "quant_algo");
  check_group_size(section, declaration);
  declaration.covers_every_linear = !declaration.formats.empty();
  if (declaration.formats.empty()) declaration.also_spells = {Dialect::kFp8, Dialect::kDeepSeek};
  return declaration;
}

// DeepSeek's method, which MiniMax calls mxfp8 when a tile is one block.
Declaration read_fp8(const Config& config, const Config& section, const std::string& method) {
  // This is NVIDIA's edition of such a model.
  if (section.text("quant_algo")) return read_modelopt(section);
  if (config.text(kExpertTypeKey) == "fp4") {
    return {.dialect = Dialect::kDeepSeek,
            .formats = {Format::kMxfp4, Format::kMxfp8E4m3},
            .claim = section.source() + " says 'expert_dtype' is fp4",
            .also_spells = {Dialect::kFp8}};
  }
  return {.dialect = Dialect::kFp8,
          .formats = {Format::kMxfp8E4m3, Format::kFp8},
          .claim = fmt::format("{} says 'quant_method' is {}", section.source(), method),
          .also_spells = {Dialect::kDeepSeek, Dialect::kModelOpt}};
}

// A lone group must agree with the format that the top of its config declares.
void check_only_group(const Config& section, const Json& group, const Declaration& declaration) {
  const Config weights(group["weights"], section.source());
  check_group_size(weights, declaration);
  const std::string conflict = fmt::format("the config's own 'format' is {}", section.find("format").dump());
  if (weights.text("type").value_or("float") != "float") weights.refuse("type", conflict, Status::kUnsupported);
  if (!group["format"].is_null() && group["format"] != section.find("format")) {
    Config(group, section.source()).refuse("format", conflict, Status::kUnsupported);
  }
}

Declaration read_compressed_tensors(const Config& section) {
  Declaration declaration = read_scheme(section, Dialect::kCompressedTensors, "format");
  if (const auto* transforms = section.find("transform_config").object(); transforms && !transforms->empty()) {
    section.refuse("transform_config", "rotated weights are not supported", Status::kUnsupported);
  }
  if (const Json& format = section.find("sparsity_config")["format"]; !format.is_null() && format != Json("dense")) {
    section.refuse("sparsity_config", "weights that are stored as sparse are not supported", Status::kUnsupported);
  }
  if (const Json::Object* groups = section.find("config_groups").object()) {
    // Each of several groups may have its own format, whatever the top says.
    if (groups->size() > 1) declaration.formats = {};
    for (const auto& [name, group] : *groups) {
      if (!declaration.formats.empty()) check_only_group(section, group, declaration);
      const Json::Array* targets = group["targets"].array();
      declaration.covers_every_linear |=
          targets != nullptr && std::ranges::count(*targets, Json("Linear")) > 0 && !group["weights"].is_null();
    }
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

Declaration read_method(const Config& config, const Config& section) {
  const std::string method = section.text("quant_method").value_or("");
  if (method.starts_with("modelopt") || (method.empty() && section.text("quant_algo"))) return read_modelopt(section);
  if (method == "compressed-tensors" || method == "compressed_tensors" || (method.empty() && section.text("format"))) {
    return read_compressed_tensors(section);
  }
  if (method == "quark") return read_quark(section);
  if (method == "torchao") return {Dialect::kTorchao, {}, section.source() + " says 'quant_method' is torchao"};
  if (method == "fp8" || method == "mxfp8") return read_fp8(config, section, method);
  if (method == "mxfp4")
    return {Dialect::kGptOss, {Format::kMxfp4}, section.source() + " says 'quant_method' is mxfp4"};
  section.refuse(
      "quant_method",
      "the dialects that can be read are modelopt, compressed-tensors, mxfp4 (gpt-oss), fp8, mxfp8, quark and torchao",
      Status::kUnsupported);
}

Declaration with_options(Declaration declaration, const Config& section) {
  refuse_unknown_keys(section, true);
  read_byte_order(section, declaration);
  declaration.tiles = read_tiles(section);
  return declaration;
}

// Diffusion models' files have ModelOpt's names and shapes, so only their metadata shows that they hold other values.
std::optional<Declaration> read_metadata(const TensorFile& file) {
  if (file.metadata().is_null()) return std::nullopt;
  std::optional<Declaration> declaration;
  for (const auto& [key, value] : *file.metadata().object()) {
    if (!describes_foreign_layout(key)) continue;
    const std::string source = fmt::format("{}: {}", file.path().string(), key);
    const bool is_known = (key == kComfyKey || key == kModelOptKey) && value.string() != nullptr;
    const Json document = is_known ? Json::parse(*value.string(), source) : Json();
    if (key == kModelOptKey && !document["quant_algo"].is_null()) {
      const Config section(document, source);
      declaration = with_options(read_modelopt(section), section);
      declaration->covers_every_linear = false;  // The file may also hold the pipeline's other models.
      if (declaration->byte_order == ByteOrder::kUsual) declaration->byte_order = ByteOrder::kModelOptFile;
    } else if (key == kComfyKey && document["layers"].object() != nullptr) {
      for (const auto& [name, layer] : *document["layers"].object()) {
        if (layer.object() != nullptr) check_comfy_layer(Config(layer, source));
      }
      if (declaration) continue;
      declaration = {.dialect = Dialect::kModelOpt, .claim = source, .byte_order = ByteOrder::kDiffusionFile};
    } else {
      fail(Status::kUnsupported,
           "{}: its metadata has '{}', as diffusion models' files do; those may swap the nibbles and tile the scales, "
           "and this one does not say how",
           file.path().string(), key);
    }
  }
  return declaration;
}

}  // namespace

bool describes_foreign_layout(std::string_view key) {
  const auto holds = [&](std::string_view word) { return key.find(word) != std::string_view::npos; };
  return holds("quantization_metadata") || key == "quantization_config" || holds("swizzle") || holds("nibble") ||
         holds("scale_layout");
}

void check_comfy_layer(const Config& layer) {
  for (const auto& [key, value] : *layer.document().object()) {
    if (key == "format" || key == "full_precision_matrix_mult" || is_off(value)) continue;
    layer.refuse(key, "that option of a layer is not supported, and could change what its weight means",
                 Status::kUnsupported);
  }
}

std::vector<Declaration> read_declarations(const Config& config, const Shards& shards) {
  std::vector<Declaration> declarations;
  for (const std::string_view key : kQuantizationKeys) {
    const Json& section = config.find(key);
    if (section.is_null() || section == Json(Json::Object{})) continue;
    if (section.object() == nullptr) config.refuse(key, "must be an object");
    const Config keys(section, config.source());
    declarations.push_back(with_options(read_method(config, keys), keys));
  }
  if (const std::filesystem::path path = shards.folder() / kModelOptConfigName;
      !config.is_embedded() && is_listed(path)) {
    const Json document = read_json_file(path);
    const Json& nested = document["quantization"];
    const Config keys(nested.is_null() ? document : nested, path.string());
    declarations.push_back(with_options(read_modelopt(keys), keys));
    if (!nested.is_null()) refuse_unknown_keys(Config(document, path.string()));
  }
  const auto is_quantized = [](const Tensor* tensor) { return quantized_weight_name(*tensor).has_value(); };
  if (shards.is_gguf() || std::ranges::none_of(shards.tensors(), is_quantized)) return declarations;
  for (const TensorFile& file : shards.files()) {
    if (std::optional<Declaration> declaration = read_metadata(file)) declarations.push_back(std::move(*declaration));
  }
  return declarations;
}

}  // namespace blockscale
