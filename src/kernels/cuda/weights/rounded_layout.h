// NVFP4 weights for 8-bit tensor cores. They keep the checkpoint's codes and scales, and a kernel rounds their products
// as it decodes them (formats/weight_rounding.h). docs/internals/layouts.md draws the layout.
//
// A block's eight magnitudes are looked up by its scale, and its weights are looked up in those. For one look-up to
// serve all 16, a thread owns a whole block of each chunk, so the activations are stored in the same order of K.
#pragma once

#include <cmath>

#include "formats/weight_rounding.h"
#include "kernels/cuda/weights/band_layout.h"

namespace blockscale::cuda::rounded {

using namespace bands;

inline constexpr int kChunkBytes = chunk_bytes(Format::kNvfp4);

// A group starts as one with float scales does: a header whose multipliers are 1, the biases, and a multiplier for each
// row. Each row's largest scale follows, and then bands of chunks.
constexpr int64_t largest_scales_offset(int64_t rows, bool has_bias) {
  return row_scales_offset(rows, has_bias) + row_floats_bytes(rows);
}
constexpr int64_t first_band_offset(int64_t rows, bool has_bias) {
  return largest_scales_offset(rows, has_bias) + row_floats_bytes(rows);
}

// A thread has two words of each row in a chunk, one for each k32 step. Nibble j of a word has value j's magnitude. The
// signs of the first four are each byte's bit 7, and those of the others its bit 3.
constexpr int word_offset(int row, int step, int t) { return codes_offset(row / 2, t) + (2 * step + row % 2) * 4; }
constexpr int sign_bit(int value) { return value % 4 * 8 + (value < 4 ? 7 : 3); }
constexpr uint32_t code_in(uint32_t word, int value) {
  return (word >> 4 * value & 7) | (word >> sign_bit(value) & 1) << 3;
}
constexpr uint32_t placed(uint32_t code, int value) { return (code & 7) << 4 * value | (code >> 3) << sign_bit(value); }
// A thread's scales of four adjacent rows are one word.
constexpr int scale_offset(int row, int t) { return kPlaneBytes + row / 4 * 16 + t * 4 + row % 4; }

// Which k of a chunk an MMA finds at that place, and the other way round.
constexpr int transposed_k(int k) { return k / 16 * 4 + k % 16 / 4 * 16 + k % 4; }

// A scale is stored as its level: an unsigned E5M3, under the power of two that brings its row's largest into [32, 64).
inline constexpr int kLevels = 18 * 8;
inline constexpr int kTopLevel = kLevels - 8;

constexpr int level_of(float scale, float largest_scale) {
  return static_cast<int>((float_bits(scale) >> 20) - (float_bits(largest_scale) >> 23 << 3)) + kTopLevel;
}
constexpr float scale_at(int level, float largest_scale) {
  return float_from_bits(((float_bits(largest_scale) >> 23 << 3) + level - kTopLevel) << 20);
}

// A byte for each of E2M1's magnitudes.
struct alignas(8) Magnitudes {
  uint32_t low;
  uint32_t high;
};

constexpr Magnitudes e4m3_magnitudes(int level) {
  uint64_t bytes = 0;
  for (uint32_t code = 0; code < 8 && level < kLevels; ++code) {
    const float units = rounded_units(WeightRounding::kE4m3, decode(code, e2m1()), scale_at(level, 32), 32);
    bytes |= uint64_t{encode(units, e4m3())} << 8 * code;
  }
  return {static_cast<uint32_t>(bytes), static_cast<uint32_t>(bytes >> 32)};
}

// Each of the low four nibbles of `picks`, all below 8, chooses a byte.
BLOCKSCALE_HOST_DEVICE inline uint32_t look_up(const Magnitudes& table, uint32_t picks) {
  uint32_t bytes = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(table.low), "r"(table.high), "r"(picks));
#else
  for (int i = 0; i < 4; ++i)
    bytes |= ((uint64_t{table.high} << 32 | table.low) >> 8 * (picks >> 4 * i & 7) & 0xFF) << 8 * i;
#endif
  return bytes;
}

// A word's eight weights as E4M3, in seven instructions.
BLOCKSCALE_HOST_DEVICE inline std::array<uint32_t, 2> decode_e4m3(uint32_t word, const Magnitudes& table) {
  constexpr uint32_t kSigns = 0x80808080;
  const uint32_t picks = word & 0x77777777;
  return {look_up(table, picks) | (word & kSigns), look_up(table, picks >> 16) | (word * 16 & kSigns)};
}

// int8_step_factor, for a scale that is worth what its level says.
constexpr float level_factor(float largest_scale) {
  return int8_step_factor(float_from_bits(float_bits(32) | (float_bits(largest_scale) & 0x007FFFFF)));
}

// One multiplication makes two magnitudes, each in the high byte of its half.
BLOCKSCALE_HOST_DEVICE inline Magnitudes int8_magnitudes(uint32_t level, float factor) {
  constexpr float kRoundsToInteger = 0x1.8p23F;
  const uint32_t step = float_bits(fmaf(scale_at(static_cast<int>(level), 32), factor, kRoundsToInteger));
  const auto two = [&](uint32_t low, uint32_t high) {
    const uint32_t counts = high << 16 | low;
    return counts * step + (0x00800080 - counts * float_bits(kRoundsToInteger));
  };
  return {look_up({two(0, 1), two(2, 3)}, 0x7531), look_up({two(4, 6), two(8, 12)}, 0x7531)};
}

// The magnitudes, all at most 127, as negative integers.
constexpr Magnitudes negated(const Magnitudes& table) {
  return {(0x80808080 - table.low) ^ 0x80808080, (0x80808080 - table.high) ^ 0x80808080};
}

// Fills each byte with its own top bit.
BLOCKSCALE_HOST_DEVICE inline uint32_t sign_masks(uint32_t word) {
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %0, 0, 0xBA98;" : "+r"(word));
  return word;
#else
  return (word >> 7 & 0x01010101) * 0xFF;
#endif
}

// A word's eight weights as INT8, in eleven instructions.
BLOCKSCALE_HOST_DEVICE inline std::array<uint32_t, 2> decode_int8(uint32_t word, const Magnitudes& table) {
  const auto four = [&](uint32_t picks, uint32_t signs) {
    const uint32_t negative = sign_masks(signs);
    return (look_up(table, picks) & ~negative) | (look_up(negated(table), picks) & negative);
  };
  const uint32_t picks = word & 0x77777777;
  return {four(picks, word), four(picks >> 16, word * 16)};
}

extern const Packing kE4m3Packing;
extern const Packing kInt8Packing;

}  // namespace blockscale::cuda::rounded
