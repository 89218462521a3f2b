// How each producer names a block-scaled weight's tensors, and says so in its config.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "base/enum_set.h"
#include "checkpoint/model/config.h"
#include "formats/dtype.h"
#include "formats/format.h"
#include "formats/recipe.h"

namespace blockscale {

enum class Dialect : uint8_t {
  kModelOpt,
  kCompressedTensors,
  kGptOss,
  kGguf,
  kQuark,
  kDeepSeek,
  kTorchao,
  kFp8,
  kComfyUi
};

constexpr std::string_view name_of(Dialect dialect) {
  switch (dialect) {
    case Dialect::kModelOpt: return "modelopt";
    case Dialect::kCompressedTensors: return "compressed-tensors";
    case Dialect::kGptOss: return "gpt-oss";
    case Dialect::kGguf: return "gguf";
    case Dialect::kQuark: return "quark";
    case Dialect::kDeepSeek: return "deepseek";
    case Dialect::kTorchao: return "torchao";
    case Dialect::kFp8: return "fp8";
    case Dialect::kComfyUi: return "comfyui";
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
    Scheme{Dialect::kModelOpt, "FP8", {Format::kFp8}},
    Scheme{Dialect::kModelOpt, "FP8_PER_CHANNEL_PER_TOKEN", {Format::kFp8}},
    Scheme{Dialect::kModelOpt, "FP8_PB_WO", {Format::kFp8}},
    Scheme{Dialect::kModelOpt, "MIXED_PRECISION", {}},
    Scheme{Dialect::kCompressedTensors, "nvfp4-pack-quantized", {Format::kNvfp4}},
    Scheme{Dialect::kCompressedTensors, "mxfp4-pack-quantized", {Format::kMxfp4}},
    Scheme{Dialect::kCompressedTensors, "mxfp8-quantized", kMxfp8Formats},
    Scheme{Dialect::kCompressedTensors, "float-quantized", {Format::kFp8}},
    Scheme{Dialect::kCompressedTensors, "naive-quantized", {Format::kFp8}},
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
    // And that compressed-tensors does. A plain tensor could end as these do, so each stack is named in full.
    Spelling{Dialect::kCompressedTensors, "experts.gate_up_proj", "_packed", "_scale", "_global_scale", true},
    Spelling{Dialect::kCompressedTensors, "experts.down_proj", "_packed", "_scale", "_global_scale", true},
    Spelling{Dialect::kCompressedTensors, "experts.gate_up_proj", "", "_scale"},
    Spelling{Dialect::kCompressedTensors, "experts.down_proj", "", "_scale"},
    // DeepSeek-V3's, which transformers and MiniMax took over. Despite the name, these scales multiply.
    Spelling{Dialect::kFp8, ".weight", "", "_scale_inv"},
    Spelling{Dialect::kFp8, "_proj", "", "_scale_inv"},
};

// In these two, P.weight keeps its name and P.scale lies beside it: DeepSeek-V4's block scales, or GGUF's global ones.
inline constexpr Spelling kDeepSeekSpelling{Dialect::kDeepSeek, ".weight"};
inline constexpr Spelling kGgufSpelling{Dialect::kGguf, ".weight"};
// These are no suffixes, but torchao's fields.
inline constexpr Spelling kTorchaoSpelling{Dialect::kTorchao, "", "qdata", "scale", "per_tensor_scale"};

// What else may lie beside a weight without changing its meaning.
inline constexpr std::array<std::string_view, 4> kActivationScales{"input_scale", "input_global_scale", "output_scale",
                                                                   "activation_scale"};
inline constexpr std::array<std::string_view, 5> kCacheScales{"q_scale", "k_scale", "v_scale", "k_bias", "v_bias"};

inline constexpr std::array<std::string_view, 2> kQuantizationKeys{"quantization_config", "compression_config"};
inline constexpr std::string_view kExpertTypeKey = "expert_dtype";
inline constexpr std::string_view kModelOptConfigName = "hf_quant_config.json";

// The rest is for the dialects that we write. This one fails if the dialect cannot hold the format.
std::string_view scheme_name(Dialect dialect, Format format);
const Spelling& spelling_for(Dialect dialect, Format format);
Recipe recipe_for(Dialect dialect, Format format, DType weights);
Shape global_scale_shape(Dialect dialect);
Json without_quantization(Json config);

}  // namespace blockscale
