// What a product does to its activations before it multiplies them.
#pragma once

#include <cstdint>
#include <string_view>

#include "formats/dtype.h"

namespace blockscale {

// The values are the C API's.
enum class Activations : int32_t { kAsGiven, kInt8 };

constexpr std::string_view name_of(Activations activations) {
  switch (activations) {
    case Activations::kAsGiven: return "as-given";
    case Activations::kInt8: return "int8";
  }
  return "unknown";
}

// The type in which activations of `dtype` are multiplied.
constexpr std::string_view name_of(DType dtype, Activations activations) {
  return activations == Activations::kAsGiven ? name_of(dtype) : name_of(activations);
}

// kInt8 cuts a row into the weights' blocks, and maps each block's largest magnitude to 127. Below this magnitude that
// factor would overflow, and the block counts as zeros.
inline constexpr float kInt8LeastMagnitude = 0x1p-120F;

}  // namespace blockscale
