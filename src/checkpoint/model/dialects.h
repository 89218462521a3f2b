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

// The modules that a config lists as not quantized, but for those that it gives as regular expressions.
struct Exclusions {
  std::string source;
  std::set<std::string> names;
  std::vector<std::string> wildcards;
};

// What one config says about the weights. Which of them are quantized is read from the tensors, never from here.
struct Declaration {
  Dialect dialect;
  EnumSet<Format> formats;  // Empty if they are mixed.
  std::string claim;        // "config.json says 'quant_algo' is NVFP4"
  Exclusions excluded;
};

inline constexpr std::string_view kModelOptConfigName = "hf_quant_config.json";

// From quantization_config and hf_quant_config.json. Fails on a method or an option that we cannot honour.
std::vector<Declaration> read_declarations(const Config& config, const Shards& shards);

// The rest is for writing ModelOpt's and compressed-tensors' dialects.
const Spelling& spelling_for(Dialect dialect, Format format);
Recipe recipe_for(Dialect dialect, Format format, DType weights);
// `ignored` are the modules left unquantized.
Json quantization_config(Dialect dialect, Format format, std::span<const std::string> ignored);
Json modelopt_config(Format format, std::span<const std::string> ignored);
Json without_quantization(Json config);

}  // namespace blockscale
