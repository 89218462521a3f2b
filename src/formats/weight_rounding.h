// NVFP4 weights for 8-bit tensor cores. An element times its block's scale has up to six significant bits, so it must
// be rounded once more. Each row is rounded in a unit of its own, which follows from the largest of its block scales.
#pragma once

#include <cstdint>

#include "formats/elements.h"

namespace blockscale {

enum class WeightRounding : uint8_t { kNone, kE4m3, kInt8 };

// With kE4m3 this is the power of two that brings `largest_scale` into [32, 64), so no weight exceeds 360 units. With
// kInt8 the largest that a weight can be is 127 units.
constexpr double rounding_unit(WeightRounding rounding, float largest_scale) {
  if (rounding == WeightRounding::kInt8) return 6.0 * largest_scale / 127;
  return float_from_bits(float_bits(largest_scale) & kFloatInfinityBits) / 32.0;
}

// With kInt8, a scale times this is what an element of 0.5 is worth, in 256ths of a unit.
constexpr float int8_step_factor(float largest_scale) { return 127 * 256 / 12.0F / largest_scale; }

// An element times its scale, in units. `largest_scale` is positive. E4M3 is the nearest, with ties to even. For INT8 a
// block's step is first rounded to a whole number of 256ths, so that a kernel can make its multiples in integers.
constexpr float rounded_units(WeightRounding rounding, float element, float scale, float largest_scale) {
  if (rounding == WeightRounding::kE4m3) {
    const auto units = static_cast<float>(element * scale / rounding_unit(rounding, largest_scale));
    return decode(encode(units, e4m3()), e4m3());
  }
  constexpr double kRoundsToInteger = 0x1.8p52;
  const double step = double{scale} * int8_step_factor(largest_scale) + kRoundsToInteger - kRoundsToInteger;
  const int units = static_cast<int>(2 * element * step + (element < 0 ? -128 : 128)) / 256;
  return static_cast<float>(units);
}

}  // namespace blockscale
