// From BF16 to MXFP8 (E4M3, scales rounded up) in packed arithmetic. A pair is two BF16 values in one register.
#pragma once

#include "formats/norm.h"
#include "kernels/cuda/common/codes.cuh"
#include "kernels/cuda/common/ptx.cuh"

namespace blockscale::cuda {

// Eight consecutive elements of a row.
struct alignas(16) Chunk {
  uint32_t pairs[4];

  __device__ static Chunk filled(uint32_t pair) { return {{pair, pair, pair, pair}}; }
  __device__ static Chunk load(const void* data, int64_t first) {
    const uint4 words = __ldca(reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(data) + first));
    return {{words.x, words.y, words.z, words.w}};
  }
  __device__ void store(void* data, int64_t first) const {
    __stwb(reinterpret_cast<uint4*>(static_cast<uint16_t*>(data) + first), {pairs[0], pairs[1], pairs[2], pairs[3]});
  }

  __device__ float operator[](int i) const {
    const float2 pair = unpack_pair<DType::kBf16>(pairs[i / 2]);
    return i % 2 == 0 ? pair.x : pair.y;
  }
  // The same value by other instructions. Otherwise ptxas keeps one pass's floats for the next, and spills.
  __device__ float permuted(int i) const {
    return __uint_as_float(__byte_perm(pairs[i / 2], 0, i % 2 == 0 ? 0x1044 : 0x3244));
  }

  __device__ Chunk plus(const Chunk& other) const {
    Chunk sum = *this;
#pragma unroll
    for (int j = 0; j < 4; ++j) asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(sum.pairs[j]) : "r"(other.pairs[j]));
    return sum;
  }
  __device__ float sum() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += permuted(i);
    return sum;
  }
  __device__ float squares(float mean) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(permuted(i) - mean, permuted(i) - mean, sum);
    return sum;
  }
};

// The larger magnitude in each half, or NaN. The signs of the result mean nothing.
__device__ __forceinline__ uint32_t peak_of(uint32_t a, uint32_t b) {
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ __forceinline__ float peak_of(float peak, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(value)));
  return peak;
}

// The scales of two blocks, from a pair of their peaks. 448 is 1.75 * 2^8, so a scale's exponent is its peak's less 8,
// plus one if the mantissa exceeds 0x60, which is when adding 0x1F carries.
class ScalePair {
 public:
  __device__ explicit ScalePair(uint32_t peaks) {
    peaks &= 0x7FFF7FFF;
    exponents_ = __vmaxu2((peaks + 0x001F001F) & 0x7F807F80, 0x04000400);
    // Infinity and NaN carry into the sign, which the permute spreads over their half.
    asm("prmt.b32 %0, %1, 0, 0xBB99;" : "=r"(not_finite_) : "r"(peaks + 0x00800080));
  }

  // In bytes 0 and 2.
  __device__ uint32_t bytes() const { return (exponents_ - 0x04000400) >> 7 | not_finite_; }
  __device__ uint32_t inverses() const { return (0x83008300 - exponents_) | not_finite_; }

 private:
  uint32_t exponents_;  // (byte + 8) << 7
  uint32_t not_finite_ = 0;
};

// What y is made of, besides x. The compiler drops the terms that a kernel leaves at their defaults.
struct ColumnWeights {
  Chunk gamma = Chunk::filled(0x3F803F80);
  float gamma_offset = -0.0F;
  Chunk beta = Chunk::filled(0x80008000);

  __device__ float apply(const Chunk& x, int i, float mean, float rsigma) const {
    return normalized(x[i], mean, rsigma, gamma[i] + gamma_offset, beta[i]);
  }
};

// `scaled(j)` gives elements 2j and 2j + 1.
template <class Scaled>
__device__ __forceinline__ uint2 encode_chunk(Scaled scaled) {
  uint32_t words[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float2 low = scaled(2 * i);
    const float2 high = scaled(2 * i + 1);
    // In one statement, so that the second conversion merges the first's result.
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        " mov.b32 %0, {low, high}; }"
        : "=r"(words[i])
        : "f"(low.x), "f"(low.y), "f"(high.x), "f"(high.y));
  }
  return {words[0], words[1]};
}

// A chunk of y, rounded to BF16. Scaling it is exact but for underflow, which is far below E4M3's least step.
struct RoundedY {
  static constexpr bool kReplacesX = true;
  Chunk values{};

  __device__ static RoundedY of(const Chunk& x, float mean, float rsigma, const ColumnWeights& weights) {
    RoundedY y;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      y.values.pairs[j] =
          pack_pair<DType::kBf16>(weights.apply(x, 2 * j, mean, rsigma), weights.apply(x, 2 * j + 1, mean, rsigma));
    }
    return y;
  }

  // A pair, the larger half of which is the chunk's peak.
  __device__ uint32_t peaks() const {
    return peak_of(peak_of(values.pairs[0], values.pairs[1]), peak_of(values.pairs[2], values.pairs[3]));
  }
  // Keeps each column's peak in this chunk.
  __device__ void keep_peaks(const RoundedY& y) {
#pragma unroll
    for (int j = 0; j < 4; ++j) values.pairs[j] = peak_of(values.pairs[j], y.values.pairs[j]);
  }
  __device__ uint32_t pair_of_peaks(int j) const { return values.pairs[j]; }

  __device__ uint2 encode(const Chunk& inverses) const {
    return encode_chunk([&](int j) {
      uint32_t pair = values.pairs[j];
      asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(inverses.pairs[j]));
      return unpack_pair<DType::kBf16>(pair);
    });
  }
};

// The same for y in FP32.
struct ExactY {
  static constexpr bool kReplacesX = false;
  float values[8]{};

  __device__ static ExactY of(const Chunk& x, float mean, float rsigma, const ColumnWeights& weights) {
    ExactY y;
#pragma unroll
    for (int i = 0; i < 8; ++i) y.values[i] = weights.apply(x, i, mean, rsigma);
    return y;
  }

  __device__ uint32_t peaks() const {
    float peak = fabsf(values[0]);
#pragma unroll
    for (int i = 1; i < 8; ++i) peak = peak_of(peak, values[i]);
    return stand_in(peak);
  }
  __device__ void keep_peaks(const ExactY& y) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = peak_of(values[i], y.values[i]);
  }
  __device__ uint32_t pair_of_peaks(int j) const { return stand_in(values[2 * j]) | stand_in(values[2 * j + 1]) << 16; }

  __device__ uint2 encode(const Chunk& inverses) const {
    return encode_chunk(
        [&](int j) { return float2{values[2 * j] * inverses[2 * j], values[2 * j + 1] * inverses[2 * j + 1]}; });
  }

 private:
  // A BF16 magnitude that takes the same scale.
  __device__ static uint32_t stand_in(float peak) {
    return min((mx_scale_byte(peak, e4m3(), Recipe::kMxRceil) << 7) + 0x3FF, 0x7FFFU);
  }
};

// One half of a pair, in every element.
__device__ __forceinline__ Chunk spread(uint32_t pair, int half) {
  return Chunk::filled(__byte_perm(pair, 0, half == 0 ? 0x1010 : 0x3232));
}

}  // namespace blockscale::cuda
