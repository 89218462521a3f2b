// Small floating-point types, bit by bit. Flush-to-zero cannot change a result, and loops over these vectorise.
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

// Orders as |value| does, with infinity and then NaN on top. Signed, because every SIMD set compares signed lanes.
constexpr int32_t magnitude_bits(float value) { return static_cast<int32_t>(float_bits(value) & 0x7FFFFFFFU); }

constexpr bool is_nan(float value) { return magnitude_bits(value) > int32_t{kFloatInfinityBits}; }
constexpr bool is_finite(float value) { return magnitude_bits(value) < int32_t{kFloatInfinityBits}; }

// `condition ? a : b`. GCC would move float arithmetic into that one's branches, and then not vectorise them.
constexpr uint32_t select_bits(bool condition, uint32_t a, uint32_t b) {
  const uint32_t mask = 0U - static_cast<uint32_t>(condition);
  return (a & mask) | (b & ~mask);
}

constexpr float power_of_two(int exponent) { return float_from_bits(static_cast<uint32_t>(exponent + 127) << 23); }

constexpr float decode(uint32_t code, Element element) {
  const uint32_t sign = (code & element.sign_bit()) << (31 - element.exponent_bits - element.mantissa_bits);
  const auto magnitude = static_cast<int32_t>(code & (element.sign_bit() - 1));
  const auto max_code = static_cast<int32_t>(element.max_code);
  const float subnormal = static_cast<float>(magnitude) * power_of_two(1 - element.bias() - element.mantissa_bits);
  const int32_t normal = (magnitude << (23 - element.mantissa_bits)) + ((127 - element.bias()) << 23);
  const uint32_t finite = select_bits(magnitude < 1 << element.mantissa_bits, float_bits(subnormal), normal);
  const uint32_t special =
      select_bits(element.has_infinity && magnitude == max_code + 1, kFloatInfinityBits, kFloatNanBits);
  return float_from_bits(sign | select_bits(magnitude > max_code, special, finite));
}

constexpr float largest(Element element) { return decode(element.max_code, element); }

// The code nearest to `value` once its magnitude is cut off at `limit`; ties go to the even code.
constexpr uint32_t nearest_code(float value, Element element, float limit) {
  const int dropped_bits = 23 - element.mantissa_bits;
  const int32_t first_binade = magnitude_bits(power_of_two(1 - element.bias()));
  const bool past_limit = magnitude_bits(value) > magnitude_bits(limit);
  const uint32_t magnitude = select_bits(past_limit, magnitude_bits(limit), magnitude_bits(value));
  const uint32_t binade =
      select_bits(magnitude_bits(value) < first_binade, first_binade, magnitude & kFloatInfinityBits);
  // The adder rounds: `anchor` is the power of two whose last place is the element's step in this binade.
  const uint32_t anchor = binade + (dropped_bits << 23);
  const uint32_t steps = float_bits(float_from_bits(magnitude) + float_from_bits(anchor)) - anchor;
  const uint32_t sign = float_bits(value) >> 31 << (element.exponent_bits + element.mantissa_bits);
  return select_bits(is_nan(value), element.nan_code, sign | (steps + ((binade - first_binade) >> dropped_bits)));
}

// To nearest, ties to even, saturating (infinity too), keeping the sign of zero.
constexpr uint32_t encode(float value, Element element) { return nearest_code(value, element, largest(element)); }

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

constexpr uint16_t float_to_f16(float value) { return static_cast<uint16_t>(nearest_code(value, e5m10(), 0x1p16F)); }

}  // namespace blockscale
