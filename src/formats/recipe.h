// How quantizers choose their scales.
#pragma once

#include <cstdint>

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

constexpr bool is_nvfp4_recipe(Recipe recipe) { return recipe >= Recipe::kModelOpt; }

constexpr bool global_scale_divides(Recipe recipe) {
  return is_nvfp4_recipe(recipe) && recipe != Recipe::kModelOpt && recipe != Recipe::kTorchao;
}

}  // namespace blockscale
