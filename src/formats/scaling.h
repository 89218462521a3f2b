// The arithmetic of quantizing and dequantizing, for host and device. docs/formats.md has it as tables.
//
// Each recipe repeats its producer's float32 steps in their order, since the order moves bytes at rounding boundaries.
// That takes IEEE division and subnormals: an IeeeScope on the host, and no fast-math option on the device.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "formats/matrix.h"
#include "formats/recipe.h"

namespace blockscale {

// A block's stored scale, and what brings its values into the elements' range.
struct BlockScale {
  uint32_t byte = 0;
  float factor = 1;
  bool divides = false;

  constexpr float apply(float value) const { return divides ? value / factor : value * factor; }
};

// `amax` is the block's largest magnitude.
constexpr uint32_t mx_scale_byte(float amax, Element element, Recipe rule) {
  if (!is_finite(amax)) return kE8m0Nan;
  constexpr int32_t kMantissa = 0x7FFFFF;
  if (rule == Recipe::kMxRceil) {
    const int32_t wanted = magnitude_bits(amax * (1 / largest(element)));
    return wanted <= magnitude_bits(decode_e8m0(0)) ? 0 : (wanted + kMantissa) >> 23;
  }
  // Added to amax's bits, this carries into the exponent just when the rule takes the next power of two.
  int32_t carry = 0;
  if (rule == Recipe::kMxEven) carry = 1 << (22 - element.mantissa_bits);
  if (rule == Recipe::kMxEven175) carry = 1 << 21;
  if (rule == Recipe::kMxCeil) carry = kMantissa;
  const int32_t element_exponent = (magnitude_bits(largest(element)) >> 23) - 127;
  return std::max(((magnitude_bits(amax) + carry) >> 23) - element_exponent, 0);
}

constexpr BlockScale mx_block_scale(float amax, Element element, Recipe rule) {
  const uint32_t byte = mx_scale_byte(amax, element, rule);
  return {byte, decode_e8m0(byte == kE8m0Nan ? byte : 254 - byte)};
}

constexpr float round_to_bf16(float value) { return bf16_to_float(float_to_bf16(value)); }

// `amax` is the tensor's largest finite magnitude. The result divides if global_scale_divides(recipe).
constexpr float nvfp4_global_scale(float amax, Recipe recipe) {
  constexpr float kRange = largest(e2m1()) * largest(e4m3());
  float scale = amax / kRange;
  if (recipe == Recipe::kCompressedTensors) scale = 1 / amax * kRange;
  if (recipe == Recipe::kCompressedTensorsBf16) scale = round_to_bf16(round_to_bf16(1 / amax) * kRange);
  if (recipe == Recipe::kTransformerEngine) scale = kRange / amax;
  // Nothing can be decoded with zero or infinity, which is what a tensor of (nearly) all zeros would get.
  return scale > 0 && is_finite(scale) ? scale : 1;
}

constexpr BlockScale nvfp4_block_scale(float amax, float global, Recipe recipe) {
  if (!is_finite(amax)) return {e4m3().nan_code, float_from_bits(kFloatNanBits)};
  // Only a global scale that is zero or not finite can ask for NaN.
  const auto byte_for = [](float wanted) { return wanted > 0 ? encode(wanted, e4m3()) : 0; };
  switch (recipe) {
    case Recipe::kModelOpt: {
      const float wanted = amax / (6 * global);
      const uint32_t byte = byte_for(wanted > 0 ? std::max(wanted, 0x1p-9F) : 1);
      return {byte, decode(byte, e4m3()) * global, true};
    }
    case Recipe::kTorchao: {
      const uint32_t byte = byte_for(std::max(0x1p-6F, amax / 6 / global));
      return {byte, 1 / global / decode(byte, e4m3())};
    }
    case Recipe::kTransformerEngine: {
      const uint32_t byte = byte_for(amax * (global * (1.0F / 6)));
      return {byte, std::min(1 / (decode(byte, e4m3()) * (1 / global)), std::numeric_limits<float>::max())};
    }
    default: {
      const float sixth = recipe == Recipe::kCompressedTensorsBf16 ? round_to_bf16(amax / 6) : amax / 6;
      const uint32_t nearest = byte_for(global * sixth);
      const uint32_t byte = nearest != 0 ? nearest : byte_for(0.125F);
      return {byte, decode(byte, e4m3()) / global, true};
    }
  }
}

// A block that holds NaN or infinity gets the NaN scale: FP4 has no other place to keep it.
constexpr BlockScale block_scale(Format format, Recipe recipe, float amax, float global) {
  switch (scale_type_of(format)) {
    case ScaleType::kE8m0: return mx_block_scale(amax, element_of(format), recipe);
    case ScaleType::kE4m3: return nvfp4_block_scale(amax, global, recipe);
    case ScaleType::kF32: break;  // Nothing is quantized to such a format.
  }
  __builtin_unreachable();
}

// What a value adds to a tensor's amax, as magnitude_bits. One NaN should spoil its block, not the whole tensor.
constexpr int32_t finite_magnitude_bits(float value) { return is_finite(value) ? magnitude_bits(value) : 0; }

// Element times scale is exact unless it overflows, so this rounds once. Devices differ in the NaN that they make.
constexpr float dequantized(float element, float scale, GlobalScale global) {
  const float value = global.divides ? element * scale / global.value : element * scale * global.value;
  return float_from_bits(select_bits(is_nan(value), kFloatNanBits, float_bits(value)));
}

}  // namespace blockscale
