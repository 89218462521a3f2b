// The numbers that Blackwell's MMAs read, by their definitions. The models in this folder take an instruction's raw
// operands and share no code with the kernels. The emulator and the shadow builds both run on them.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <limits>

// For the functions that read through their caller, which in a shadow build is device code.
#ifdef __CUDACC__
#define BLOCKSCALE_MODEL __device__
#else
#define BLOCKSCALE_MODEL
#endif

namespace blockscale::models {

enum class Code : uint8_t { kE2m1, kE4m3, kE5m2, kBf16, kF16, kUe4m3, kUe8m0 };

constexpr double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(1023 + exponent) << 52);
}

constexpr double float_value(uint32_t bits, int exponent_bits, int mantissa_bits, uint32_t largest) {
  const uint32_t sign = 1U << (exponent_bits + mantissa_bits);
  const uint32_t magnitude = bits % sign;
  const auto field = static_cast<int>(magnitude >> mantissa_bits);
  const uint32_t mantissa = magnitude % (1U << mantissa_bits);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  double value =
      (mantissa + (field > 0 ? 1U << mantissa_bits : 0)) * power_of_two((field > 0 ? field : 1) - bias - mantissa_bits);
  if (magnitude > largest)
    value = mantissa == 0 ? std::numeric_limits<double>::infinity() : std::numeric_limits<double>::quiet_NaN();
  return (bits & sign) != 0 ? -value : value;
}

// Ignores the bits above its own.
constexpr double value_of(Code code, uint32_t bits) {
  switch (code) {
    case Code::kE2m1: return float_value(bits, 2, 1, 0x7);
    case Code::kE4m3: return float_value(bits, 4, 3, 0x7E);
    case Code::kE5m2: return float_value(bits, 5, 2, 0x7B);
    case Code::kBf16: return float_value(bits, 8, 7, 0x7F7F);
    case Code::kF16: return float_value(bits, 5, 10, 0x7BFF);
    case Code::kUe4m3: return float_value(bits % 128, 4, 3, 0x7E);
    default:
      return bits % 256 == 255 ? std::numeric_limits<double>::quiet_NaN()
                               : power_of_two(static_cast<int>(bits % 256) - 127);
  }
}

// A row of A or a column of B along one MMA's K, times its scales. Zeros follow a shorter K.
using Line = std::array<double, 64>;

constexpr float add_product(float sum, const Line& a, const Line& b) {
  std::array<double, 4> parts{};
  for (size_t k = 0; k < a.size(); k += parts.size()) {
    for (size_t i = 0; i < parts.size(); ++i) parts[i] += a[k + i] * b[k + i];
  }
  return static_cast<float>(sum + (parts[0] + parts[1] + (parts[2] + parts[3])));
}

struct Place {
  int row;
  int col;

  bool operator==(const Place&) const = default;
};

}  // namespace blockscale::models
