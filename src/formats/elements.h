// Small floating-point types, bit by bit. Integer arithmetic only, so flush-to-zero cannot change a result.
#pragma once

#include <bit>
#include <cstdint>

#include "base/math.h"

namespace blockscale {

// Codes 0 to max_code are the finite magnitudes in rising order.
struct Element {
  int exponent_bits;
  int mantissa_bits;
  uint32_t max_code;
  uint32_t nan_code;  // What NaN encodes to. E2M1 has no NaN and takes +6.
  bool has_infinity;

  constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  constexpr uint32_t sign_bit() const { return 1U << (exponent_bits + mantissa_bits); }
};

// Functions, because device code cannot refer to a constant of class type.
constexpr Element e2m1() { return {2, 1, 0x7, 0x7, false}; }
constexpr Element e4m3() { return {4, 3, 0x7E, 0x7F, false}; }
constexpr Element e5m2() { return {5, 2, 0x7B, 0x7F, true}; }
constexpr Element e5m10() { return {5, 10, 0x7BFF, 0x7FFF, true}; }  // FP16

inline constexpr uint32_t kFloatInfinityBits = 0x7F800000;
inline constexpr uint32_t kFloatNanBits = 0x7FC00000;

constexpr uint32_t float_bits(float value) { return std::bit_cast<uint32_t>(value); }
constexpr float float_from_bits(uint32_t bits) { return std::bit_cast<float>(bits); }

constexpr float decode(uint32_t code, Element element) {
  const uint32_t sign = (code & element.sign_bit()) != 0 ? 0x80000000U : 0;
  const uint32_t hidden_bit = 1U << element.mantissa_bits;
  const int widen = 23 - element.mantissa_bits;
  uint32_t magnitude = code & (element.sign_bit() - 1);
  if (magnitude > element.max_code) {
    const bool infinite = element.has_infinity && magnitude == element.max_code + 1;
    return float_from_bits(sign | (infinite ? kFloatInfinityBits : kFloatNanBits));
  }
  if (magnitude == 0) return float_from_bits(sign);
  auto rebias = static_cast<uint32_t>(127 - element.bias());
  for (; magnitude < hidden_bit; magnitude *= 2) --rebias;
  return float_from_bits(sign | ((magnitude << widen) + (rebias << 23)));
}

// The nearest magnitude code to |value| / 2^exponent, ties to even. It may exceed max_code. Not for NaN.
constexpr uint32_t round_magnitude(float value, Element element, int exponent = 0) {
  const uint32_t bits = float_bits(value) & 0x7FFFFFFFU;
  if (bits == 0) return 0;
  if (bits == kFloatInfinityBits) return element.max_code + 1;
  int field = static_cast<int>(bits >> 23);
  uint32_t significand = (bits & 0x7FFFFFU) | 0x800000U;
  if (field == 0) {
    for (field = 1, significand = bits; significand < 0x800000U; significand *= 2) --field;
  }
  const int target_field = field - 127 - exponent + element.bias();
  const int dropped = 23 - element.mantissa_bits + (target_field < 1 ? 1 - target_field : 0);
  if (dropped > 24) return 0;
  const uint32_t rounded = (significand + (1U << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
  return rounded + (target_field > 1 ? static_cast<uint32_t>(target_field - 1) << element.mantissa_bits : 0);
}

constexpr bool is_nan(float value) { return (float_bits(value) & 0x7FFFFFFFU) > kFloatInfinityBits; }

// Encodes value / 2^exponent: to nearest, ties to even, saturating (infinity too), keeping the sign of zero.
constexpr uint32_t encode(float value, Element element, int exponent = 0) {
  if (is_nan(value)) return element.nan_code;
  const uint32_t magnitude = round_magnitude(value, element, exponent);
  const uint32_t sign = float_bits(value) >> 31 != 0 ? element.sign_bit() : 0;
  return sign | (magnitude < element.max_code ? magnitude : element.max_code);
}

inline constexpr uint32_t kE8m0Nan = 255;

// Byte 0 is 2^-127, a subnormal float, and not zero.
constexpr float decode_e8m0(uint32_t byte) {
  if (byte == kE8m0Nan) return float_from_bits(kFloatNanBits);
  return float_from_bits(byte == 0 ? 0x00400000U : byte << 23);
}

constexpr float bf16_to_float(uint16_t bits) { return float_from_bits(uint32_t{bits} << 16); }
constexpr float f16_to_float(uint16_t bits) { return decode(bits, e5m10()); }

// The two casts round to nearest even, and overflow to infinity.
constexpr uint16_t float_to_bf16(float value) {
  const uint32_t bits = float_bits(value);
  return static_cast<uint16_t>(is_nan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

constexpr uint16_t float_to_f16(float value) {
  constexpr uint32_t kInfinity = e5m10().max_code + 1;
  if (is_nan(value)) return static_cast<uint16_t>(e5m10().nan_code);
  const uint32_t magnitude = round_magnitude(value, e5m10());
  return static_cast<uint16_t>((float_bits(value) >> 16 & 0x8000) | (magnitude < kInfinity ? magnitude : kInfinity));
}

}  // namespace blockscale
