// The GPU's small floating-point types by their definitions, sharing no code with what the kernels use.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "emulator/program.h"

namespace blockscale::emulator {

struct SmallFloat {
  int exponent_bits;
  int mantissa_bits;
  uint32_t largest_code;

  // That of the first such word of the opcode, from word `first` on.
  static const SmallFloat* named_in(const Instruction& instruction, size_t first = 0) {
    static constexpr SmallFloat kBf16{8, 7, 0x7F7F};
    static constexpr SmallFloat kF16{5, 10, 0x7BFF};
    static constexpr SmallFloat kE4m3{4, 3, 0x7E};
    static constexpr SmallFloat kE5m2{5, 2, 0x7B};
    static constexpr SmallFloat kE2m1{2, 1, 0x7};
    for (size_t index = first; index < instruction.words.size(); ++index) {
      const std::string& word = instruction.words[index];
      if (word.starts_with("bf16")) return &kBf16;
      if (word.starts_with("f16")) return &kF16;
      if (word.starts_with("e4m3")) return &kE4m3;
      if (word.starts_with("e5m2")) return &kE5m2;
      if (word.starts_with("e2m1")) return &kE2m1;
    }
    return nullptr;
  }

  int bits() const { return 1 + exponent_bits + mantissa_bits; }
  uint32_t sign_bit() const { return 1U << (bits() - 1); }
  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }

  // Ignores the bits above its own.
  double value(uint64_t code) const {
    const uint32_t magnitude = code & (sign_bit() - 1);
    const int field = static_cast<int>(magnitude >> mantissa_bits);
    const uint32_t mantissa = magnitude - (field << mantissa_bits);
    const double step =
        std::bit_cast<double>(uint64_t(1023 + least_exponent() + std::max(field, 1) - 1 - mantissa_bits) << 52);
    double result = (mantissa + (field > 0 ? 1 << mantissa_bits : 0)) * step;
    if (magnitude > largest_code) result = mantissa == 0 ? INFINITY : NAN;
    return (code & sign_bit()) != 0 ? -result : result;
  }

  uint64_t nearest(double number, bool saturates = false) const {
    if (std::isnan(number)) return sign_bit() - 1;
    const double magnitude = std::min(std::abs(number), 0x1p200);
    const int exponent = magnitude == 0 ? least_exponent() : std::max(std::ilogb(magnitude), least_exponent());
    const auto steps = static_cast<uint32_t>(std::nearbyint(std::ldexp(magnitude, mantissa_bits - exponent)));
    const uint32_t code = ((exponent - least_exponent()) << mantissa_bits) + steps;
    return std::min(code, largest_code + (saturates ? 0 : 1)) | (std::signbit(number) ? sign_bit() : 0);
  }
};

}  // namespace blockscale::emulator
