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

struct RecipeInfo {
  const char* name;
  ScaleType scale_type;  // It serves the formats that have this kind of scale.
  bool global_scale_divides = false;
};

constexpr RecipeInfo info_of(Recipe recipe) {
  switch (recipe) {
    case Recipe::kMxFloor: return {"floor", ScaleType::kE8m0};
    case Recipe::kMxRceil: return {"rceil", ScaleType::kE8m0};
    case Recipe::kMxEven: return {"even", ScaleType::kE8m0};
    case Recipe::kMxEven175: return {"even175", ScaleType::kE8m0};
    case Recipe::kMxCeil: return {"ceil", ScaleType::kE8m0};
    case Recipe::kModelOpt: return {"modelopt", ScaleType::kE4m3};
    case Recipe::kCompressedTensors: return {"compressed_tensors", ScaleType::kE4m3, true};
    case Recipe::kCompressedTensorsBf16: return {"compressed_tensors_bf16", ScaleType::kE4m3, true};
    case Recipe::kTorchao: return {"torchao", ScaleType::kE4m3};
    case Recipe::kTransformerEngine: return {"transformer_engine", ScaleType::kE4m3, true};
  }
  return {"unknown", ScaleType::kE8m0};
}

constexpr std::string_view name_of(Recipe recipe) { return info_of(recipe).name; }
constexpr bool is_nvfp4_recipe(Recipe recipe) { return info_of(recipe).scale_type == ScaleType::kE4m3; }
constexpr bool global_scale_divides(Recipe recipe) { return info_of(recipe).global_scale_divides; }

// Activations are quantized by this recipe.
constexpr Recipe usual_recipe(Format format) {
  switch (scale_type_of(format)) {
    case ScaleType::kE8m0:
    case ScaleType::kF32: return Recipe::kMxRceil;
    case ScaleType::kE4m3: return Recipe::kModelOpt;
  }
  __builtin_unreachable();
}

}  // namespace blockscale
