// How each producer names a block-scaled weight's tensors, and says so in its config.
#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/enum_set.h"
#include "checkpoint/model/config.h"
#include "formats/dtype.h"
#include "formats/format.h"
#include "formats/recipe.h"

namespace blockscale {

enum class Dialect : uint8_t { kModelOpt, kCompressedTensors, kGptOss, kGguf, kQuark, kDeepSeek, kTorchao };

constexpr std::string_view name_of(Dialect dialect) {
  switch (dialect) {
    case Dialect::kModelOpt: return "modelopt";
    case Dialect::kCompressedTensors: return "compressed-tensors";
    case Dialect::kGptOss: return "gpt-oss";
    case Dialect::kGguf: return "gguf";
    case Dialect::kQuark: return "quark";
    case Dialect::kDeepSeek: return "deepseek";
    case Dialect::kTorchao: return "torchao";
  }
  return "unknown";
}

inline constexpr std::array kWrittenDialects{Dialect::kModelOpt, Dialect::kCompressedTensors, Dialect::kGptOss};

struct Scheme {
  Dialect dialect;
  std::string_view name;  // ModelOpt's quant_algo, compressed-tensors' format, or gpt-oss's quant_method.
  EnumSet<Format> formats;
  bool adds_tensors = false;  // Those are refused weight by weight.
};

inline constexpr EnumSet kMxfp8Formats{Format::kMxfp8E4m3, Format::kMxfp8E5m2};

// We write each format's first row. Those are weight-only where there is a choice, since we calibrate no activations.
inline constexpr std::array kSchemes{
    Scheme{Dialect::kModelOpt, "W4A16_NVFP4", {Format::kNvfp4}},
    Scheme{Dialect::kModelOpt, "NVFP4", {Format::kNvfp4}},
    Scheme{Dialect::kModelOpt, "W4A8_NVFP4_FP8", {Format::kNvfp4}},
    Scheme{Dialect::kModelOpt, "NVFP4_AWQ", {Format::kNvfp4}, true},
    Scheme{Dialect::kModelOpt, "NVFP4_SVD", {Format::kNvfp4}, true},
    Scheme{Dialect::kModelOpt, "W4A16_MXFP4", {Format::kMxfp4}},
    Scheme{Dialect::kModelOpt, "MXFP4", {Format::kMxfp4}},
    Scheme{Dialect::kModelOpt, "W4A8_MXFP4_FP8", {Format::kMxfp4}},
    Scheme{Dialect::kModelOpt, "MXFP8", kMxfp8Formats},
    Scheme{Dialect::kModelOpt, "MIXED_PRECISION", {}},
    Scheme{Dialect::kCompressedTensors, "nvfp4-pack-quantized", {Format::kNvfp4}},
    Scheme{Dialect::kCompressedTensors, "mxfp4-pack-quantized", {Format::kMxfp4}},
    Scheme{Dialect::kCompressedTensors, "mxfp8-quantized", kMxfp8Formats},
    Scheme{Dialect::kCompressedTensors, "mixed-precision", {}},
    Scheme{Dialect::kGptOss, "mxfp4", {Format::kMxfp4}},
};

// The tensors that replace a weight. Each is a suffix to the name that the weight has when it is not quantized.
struct Spelling {
  Dialect dialect;
  std::string_view weight_ending;  // How that name ends.
  std::string_view codes;
  std::string_view scales;
  std::string_view global_scale;  // Empty if the spelling has no NVFP4.
  bool global_scale_divides = false;
  bool codes_in_blocks = false;      // The codes are [..., K/32, 16], not [..., K/2].
  bool plain_is_transposed = false;  // Unquantized, the weight is [experts, K, N].
};

inline constexpr std::array kSpellings{
    Spelling{Dialect::kCompressedTensors, ".weight", "_packed", "_scale", "_global_scale", true},
    // compressed-tensors spells MXFP8 like this too, and Quark MXFP4.
    Spelling{Dialect::kModelOpt, ".weight", "", "_scale", "_scale_2"},
    Spelling{Dialect::kGptOss, "_proj", "_blocks", "_scales", "", false, true, true},
    Spelling{Dialect::kGptOss, "_weight", ".blocks", ".scales", "", false, true},
    // Experts that ModelOpt leaves stacked.
    Spelling{Dialect::kModelOpt, "_proj", "", "_weight_scale", "_weight_scale_2"},
};

// In these two, P.weight keeps its name and P.scale lies beside it: DeepSeek-V4's block scales, or GGUF's global ones.
inline constexpr Spelling kDeepSeekSpelling{Dialect::kDeepSeek, ".weight"};
inline constexpr Spelling kGgufSpelling{Dialect::kGguf, ".weight"};
// These are no suffixes, but torchao's fields.
inline constexpr Spelling kTorchaoSpelling{Dialect::kTorchao, "", "qdata", "scale", "per_tensor_scale"};

// What else may lie beside a weight without changing its meaning.
inline constexpr std::array<std::string_view, 3> kActivationScales{"input_scale", "input_global_scale", "output_scale"};
inline constexpr std::array<std::string_view, 5> kCacheScales{"q_scale", "k_scale", "v_scale", "k_bias", "v_bias"};

// The modules that a config lists as not quantized.
struct Exclusions {
  std::string source;
  std::set<std::string> names;
  std::vector<std::string> wildcards;
  std::vector<std::string> regexes;
};

// What one config says about the weights. Which of them are quantized is read from the tensors, never from here.
struct Declaration {
  Dialect dialect;
  EnumSet<Format> formats;  // Empty if they are mixed.
  std::string claim;        // "config.json says 'quant_algo' is NVFP4"
  Exclusions excluded;
  bool covers_every_linear = false;  // It says that each linear layer that it does not exclude is quantized.
};

inline constexpr std::string_view kModelOptConfigName = "hf_quant_config.json";

// Whether a safetensors file with this key in its metadata may order its codes or scales in a way of its own.
bool describes_foreign_layout(std::string_view key);

// From quantization_config and hf_quant_config.json. Fails on a method or an option that we cannot honour.
std::vector<Declaration> read_declarations(const Config& config, const Shards& shards);

// The rest is for the dialects that we write. This one fails if the dialect cannot hold the format.
std::string_view scheme_name(Dialect dialect, Format format);
const Spelling& spelling_for(Dialect dialect, Format format);
Recipe recipe_for(Dialect dialect, Format format, DType weights);
Shape global_scale_shape(Dialect dialect);
Json without_quantization(Json config);

}  // namespace blockscale
