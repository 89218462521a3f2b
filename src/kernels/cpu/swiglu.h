// The gated activation, four values at a time. With libm's exp it took a tenth of a narrow expert's time.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "formats/layer.h"

namespace blockscale::cpu {

using Floats4 [[gnu::vector_size(16)]] = float;
using Words4 [[gnu::vector_size(16)]] = uint32_t;

// Both keep a NaN.
inline Floats4 at_most(Floats4 values, float limit) { return values > limit ? limit : values; }
inline Floats4 at_least(Floats4 values, float limit) { return values < limit ? limit : values; }

// e^x = 2^n * e^r with |r| <= ln(2) / 2. It is for 1 + e^x: it stops falling at e^-87, and is infinite from e^88.4.
inline Floats4 exponential(Floats4 x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  constexpr float kLog2E = 0x1.715476p0F;
  constexpr float kLn2High = 0x1.62e4p-1F;  // Short enough that n * kLn2High is exact.
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  x = at_least(at_most(x, 89), -87);
  const Floats4 shifted = x * kLog2E + kRounder;
  const Floats4 n = shifted - kRounder;
  const Floats4 r = x - n * kLn2High - n * kLn2Low;
  Floats4 series = r * (1.0F / 5040) + 1.0F / 720;
  for (const float coefficient : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) series = series * r + coefficient;
  return series * std::bit_cast<Floats4>((std::bit_cast<Words4>(shifted) + 127) << 23);
}

// `pairs` holds gate, up, gate, up, ...; `count` is a multiple of 4.
inline void apply_swiglu(const Swiglu& swiglu, const float* pairs, int64_t count, float* output) {
  for (int64_t index = 0; index < count; index += 4, pairs += 8) {
    const Floats4 gate = at_most(Floats4{pairs[0], pairs[2], pairs[4], pairs[6]}, swiglu.limit);
    const Floats4 up = at_least(at_most(Floats4{pairs[1], pairs[3], pairs[5], pairs[7]}, swiglu.limit), -swiglu.limit);
    const Floats4 result = gate / (1.0F + exponential(-swiglu.alpha * gate)) * (up + swiglu.up_offset);
    std::memcpy(output + index, &result, sizeof(result));
  }
}

}  // namespace blockscale::cpu
