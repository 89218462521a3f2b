// How quantizers choose their scales.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "formats/format.h"

namespace blockscale {

// The values are the C API's.
enum class Recipe : int32_t {
  kMxFloor = 1,
  kMxRceil,
  kMxEven,
  kMxEven175,
  kMxCeil,
  kModelOpt,
  kCompressedTensors,
  kCompressedTensorsBf16,
  kTorchao,
  kTransformerEngine,
};

inline constexpr std::array kRecipes{Recipe::kMxFloor,
                                     Recipe::kMxRceil,
                                     Recipe::kMxEven,
                                     Recipe::kMxEven175,
                                     Recipe::kMxCeil,
                                     Recipe::kModelOpt,
                                     Recipe::kCompressedTensors,
                                     Recipe::kCompressedTensorsBf16,
                                     Recipe::kTorchao,
                                     Recipe::kTransformerEngine};

constexpr std::string_view name_of(Recipe recipe) {
  switch (recipe) {
    case Recipe::kMxFloor: return "floor";
    case Recipe::kMxRceil: return "rceil";
    case Recipe::kMxEven: return "even";
    case Recipe::kMxEven175: return "even175";
    case Recipe::kMxCeil: return "ceil";
    case Recipe::kModelOpt: return "modelopt";
    case Recipe::kCompressedTensors: return "compressed_tensors";
    case Recipe::kCompressedTensorsBf16: return "compressed_tensors_bf16";
    case Recipe::kTorchao: return "torchao";
    case Recipe::kTransformerEngine: return "transformer_engine";
  }
  return "unknown";
}

// Activations are quantized by it.
constexpr Recipe usual_recipe(Format format) { return format == Format::kNvfp4 ? Recipe::kModelOpt : Recipe::kMxRceil; }

constexpr bool is_nvfp4_recipe(Recipe recipe) { return recipe >= Recipe::kModelOpt; }

constexpr bool global_scale_divides(Recipe recipe) {
  return is_nvfp4_recipe(recipe) && recipe != Recipe::kModelOpt && recipe != Recipe::kTorchao;
}

}  // namespace blockscale
