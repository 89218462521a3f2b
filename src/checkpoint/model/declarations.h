// What a model's configs, and its files' metadata, say about its quantized weights.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/model/dialects.h"
#include "formats/float_scales.h"

namespace blockscale {

// The modules that a config lists as not quantized.
struct Exclusions {
  std::string source;
  std::set<std::string> names;
  std::vector<std::string> wildcards;
  std::vector<std::string> regexes;
};

// The order of a weight's bytes, where a config or a file's metadata speaks of it.
enum class ByteOrder : uint8_t {
  kUsual,
  kGiven,          // The config says which nibble comes first, and whether scales are tiled.
  kModelOptFile,   // The low nibble comes first, and NVFP4's scales may be tiled.
  kDiffusionFile,  // ComfyUI's or Black Forest Labs'. Scales are tiled, and either nibble may come first.
};

// What one config says about the weights. Which of them are quantized is read from the tensors, never from here.
struct Declaration {
  Dialect dialect;
  EnumSet<Format> formats;  // Empty if they are mixed.
  std::string claim;        // "config.json says 'quant_algo' is NVFP4"
  Exclusions excluded;
  bool covers_every_linear = false;  // It says that each linear layer that it does not exclude is quantized.
  EnumSet<Dialect> also_spells;      // ModelOpt leaves the layers that it does not quantize again as they came.
  std::vector<ScaleTile> tiles;      // What FP8's scales cover, in any of its layers.
  ByteOrder byte_order = ByteOrder::kUsual;
  bool high_nibble_first = false;  // These two are for kGiven.
  ScaleLayout scale_layout = ScaleLayout::kLinear;
};

// Whether a safetensors file with this key in its metadata may order its codes or scales in a way of its own.
bool describes_foreign_layout(std::string_view key);

// ComfyUI describes each layer by a JSON object. Fails on an option that we cannot honour.
void check_comfy_layer(const Config& layer);

// From quantization_config, hf_quant_config.json and the metadata. Fails on a method or an option that we cannot
// honour.
std::vector<Declaration> read_declarations(const Config& config, const Shards& shards);

}  // namespace blockscale
