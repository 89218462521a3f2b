// What a product does to its activations before it multiplies them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "formats/activation.h"
#include "formats/dtype.h"
#include "formats/format.h"
#include "formats/recipe.h"

namespace blockscale {

// The values are the C API's. kFp8 is MXFP8 whose block is the whole row, so that its scale can wait for the epilogue.
enum class InputQuant : int32_t { kAsGiven, kInt8, kNvfp4, kMxfp4, kMxfp8, kFp8, kNvfp4Static };

inline constexpr std::array kInputQuants{InputQuant::kAsGiven,    InputQuant::kInt8,  InputQuant::kNvfp4,
                                         InputQuant::kMxfp4,      InputQuant::kMxfp8, InputQuant::kFp8,
                                         InputQuant::kNvfp4Static};

// The global scales of kNvfp4Static, which a checkpoint's calibration fixed. They multiply.
struct StaticScales {
  float input = 1;
  float hidden = 1;  // A layer's second product takes this one.

  bool operator==(const StaticScales&) const = default;
};

struct InputQuantInfo {
  const char* name;
  Format format;  // Block-scaled activations have this format. The others have Format{}.
};

constexpr InputQuantInfo info_of(InputQuant input_quant) {
  switch (input_quant) {
    case InputQuant::kAsGiven: return {"as-given", {}};
    case InputQuant::kInt8: return {"int8", {}};
    case InputQuant::kNvfp4: return {"nvfp4", Format::kNvfp4};
    case InputQuant::kMxfp4: return {"mxfp4", Format::kMxfp4};
    case InputQuant::kMxfp8: return {"mxfp8", Format::kMxfp8E4m3};
    case InputQuant::kFp8: return {"fp8", Format::kMxfp8E4m3};
    case InputQuant::kNvfp4Static: return {"nvfp4-static", Format::kNvfp4};
  }
  return {"unknown", {}};
}

constexpr std::string_view name_of(InputQuant input_quant) { return info_of(input_quant).name; }
constexpr Format format_of(InputQuant input_quant) { return info_of(input_quant).format; }
constexpr bool is_block_scaled(InputQuant input_quant) { return format_of(input_quant) != Format{}; }

// The first mode that quantizes to `format`, or kAsGiven if none does.
constexpr InputQuant input_quant_of(Format format) {
  const auto found = std::ranges::find(kInputQuants, format, format_of);
  return found != kInputQuants.end() ? *found : InputQuant::kAsGiven;
}

// The type in which activations of `dtype` are multiplied.
constexpr std::string_view name_of(DType dtype, InputQuant input_quant) {
  return input_quant == InputQuant::kAsGiven ? name_of(dtype) : name_of(input_quant);
}

// Block-scaled activations have the weights' kind of scale, and no fewer bits.
constexpr bool suits(InputQuant input_quant, Format weights) {
  if (input_quant == InputQuant::kFp8) return is_fp4(weights);
  if (input_quant == InputQuant::kMxfp8) return scale_type_of(weights) == ScaleType::kE8m0;
  return !is_block_scaled(input_quant) || format_of(input_quant) == weights;
}

// A shared expert in a format of its own takes its input as given, unless the layer's mode also goes with that format.
constexpr InputQuant input_quant_for_shared(InputQuant input_quant, Format weights) {
  const bool goes = input_quant == InputQuant::kInt8 ? is_fp4(weights) : suits(input_quant, weights);
  return goes ? input_quant : InputQuant::kAsGiven;
}

// kInt8 cuts a row into blocks, and maps each block's largest magnitude to 127. On the CPU they are the weights' own. A
// GPU's are longer, since it must leave the integers at each block's end; one for a whole row would not bear outliers.
inline constexpr int kGpuInt8Block = 128;
// Below this magnitude that factor would overflow, and the block counts as zeros.
inline constexpr float kInt8LeastMagnitude = 0x1p-120F;

// With kNvfp4 each row has its own global scale, so that no token depends on another and nothing needs
// calibration. It is the power of two that brings the row's largest finite magnitude into [1024, 2048).
constexpr float nvfp4_row_scale(float amax) {
  constexpr int32_t kLeastExponentField = 27;  // Times a block's scale, it stays a normal float.
  return float_from_bits(std::max((magnitude_bits(amax) >> 23) - 10, kLeastExponentField) << 23);
}

// Whether a block's codes and scale follow from its own values, so that an epilogue can make them.
constexpr bool is_blockwise(InputQuant input_quant) {
  using enum InputQuant;
  return input_quant == kMxfp4 || input_quant == kMxfp8 || input_quant == kNvfp4Static;
}

// A clamp bounds a layer's hidden values. With kFp8 that bound then stands for each row's largest magnitude, so that
// they can be quantized as they are made. Returns 0 if there is no bound, or one so large that it would cost precision.
constexpr float hidden_amax(InputQuant input_quant, const ExpertActivation& activation) {
  const float limit = activation.limit;
  if (input_quant != InputQuant::kFp8 || !activation.is_sigmoid_gate()) return 0;
  const float bound = limit * (limit + std::max(activation.up_offset, -activation.up_offset));
  const bool holds_below_zero = activation.alpha * limit >= 1;  // Below zero, a sigmoid gate stays above -0.28 / alpha.
  return holds_below_zero && bound >= 1 && bound <= 112 ? bound : 0;
}

}  // namespace blockscale
