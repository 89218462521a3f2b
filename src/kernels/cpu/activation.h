// The activation functions, written so that each instruction set vectorises them and all give the same bits. With
// libm's exp they took a tenth of a narrow expert's time.
#pragma once

#include <cstdint>

#include "formats/activation.h"
#include "formats/elements.h"

namespace blockscale::cpu {

// Both keep a NaN.
constexpr float at_most(float value, float limit) {
  return float_from_bits(select_bits(value > limit, float_bits(limit), float_bits(value)));
}
constexpr float at_least(float value, float limit) {
  return float_from_bits(select_bits(value < limit, float_bits(limit), float_bits(value)));
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2. It is for 1 + e^x: it stops falling at e^-87, and is infinite from e^88.4.
[[gnu::always_inline]] inline float exponential(float x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  constexpr float kLog2E = 0x1.715476p0F;
  constexpr float kLn2High = 0x1.62e4p-1F;  // Short enough that n * kLn2High is exact.
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  x = at_least(at_most(x, 89), -87);
  const float shifted = x * kLog2E + kRounder;
  const float n = shifted - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low;
  const float tail = ((r * (1.0F / 5040) + 1.0F / 720) * r + 1.0F / 120) * r + 1.0F / 24;
  const float series = (((tail * r + 1.0F / 6) * r + 0.5F) * r + 1) * r + 1;
  return series * float_from_bits((float_bits(shifted) + 127) << 23);
}

struct VectorMath {
  [[gnu::always_inline]] static float exp(float x) { return exponential(x); }
  [[gnu::always_inline]] static float divide(float a, float b) { return a / b; }
  // Near zero the exponential would cancel, so the series stands in.
  [[gnu::always_inline]] static float tanh(float x) {
    const float square = x * x;
    const float series =
        x + x * square * (-1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315 + square * (62.0F / 2835))));
    return float_from_bits(
        select_bits(square < 0.09F, float_bits(series), float_bits(1 - 2 / (1 + exponential(2 * x)))));
  }
};

// `pairs` holds gate, up, gate, up, ...
template <ActivationFunction kFunction>
[[gnu::always_inline]] inline void apply_gate(const KernelActivation activation, const float* pairs, int64_t count,
                                              float* output) {
  for (int64_t index = 0; index < count; ++index) {
    const float gate = at_most(pairs[2 * index], activation.gate_limit);
    float up = at_least(at_most(pairs[2 * index + 1], activation.limit), -activation.limit);
    if constexpr (kFunction == ActivationFunction::kSitu) {
      const float capped = activation.situ_linear_beta * VectorMath::tanh(up * activation.inverse_linear_beta);
      up = float_from_bits(select_bits(activation.situ_linear_beta != 0, float_bits(capped), float_bits(up)));
    }
    output[index] = apply_function<kFunction, VectorMath>(activation, gate) * (up + activation.up_offset);
  }
}

[[gnu::always_inline]] inline void apply_ungated(const KernelActivation activation, const float* values, int64_t count,
                                                 float* output) {
  for (int64_t index = 0; index < count; ++index) {
    output[index] = apply_function<ActivationFunction::kRelu2, VectorMath>(
        activation, at_most(values[index], activation.gate_limit));
  }
}

}  // namespace blockscale::cpu
