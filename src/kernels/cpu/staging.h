// How activations are staged for each kind of arithmetic: a row is cut into chunks, and a chunk is 32-bit words that
// are broadcast to every lane. A word holds as many columns as one instruction multiplies, in the order in which they
// fall out of a unit of FP4 codes.
//
// Everything here is inlined into each instruction set's code, and vectorised there.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "formats/input_quant.h"
#include "kernels/cpu/runs.h"
#include "kernels/kernel.h"

namespace blockscale::cpu {

// One column to a word.
struct FloatChunk {
  static constexpr int kWordCols = 1;
  static constexpr Needs kNeeds{
      .formats = {Format::kNvfp4, Format::kMxfp4, Format::kMxfp8E4m3, Format::kMxfp8E5m2, Format::kFp8},
      .dtypes = kAnyFloat.dtypes};

  std::array<float, kChunk> words;

  template <int kBlock>
  [[gnu::always_inline]] void set_block(int64_t block, const float* values) {
    std::memcpy(&words[block * kBlock], values, kBlock * sizeof(float));
  }
};

// Word j of a unit holds its columns j and j + 4: the codes at the same place in the unit's two halves.
struct Bf16Chunk {
  static constexpr int kWordCols = 2;
  static constexpr Needs kNeeds{.formats = {Format::kNvfp4, Format::kMxfp4}, .dtypes = {DType::kBf16}};

  std::array<uint32_t, kChunk / kWordCols> words;

  template <int kBlock>
  [[gnu::always_inline]] void set_block(int64_t block, const float* values) {
    using Unit [[gnu::vector_size(16)]] = uint16_t;
    std::array<uint16_t, kBlock> rounded{};
    for (int col = 0; col < kBlock; ++col) rounded[col] = float_to_bf16(values[col]);
    for (int col = 0; col < kBlock; col += 8) {
      Unit unit;
      std::memcpy(&unit, &rounded[col], sizeof(unit));
      unit = __builtin_shufflevector(unit, unit, 0, 4, 1, 5, 2, 6, 3, 7);
      std::memcpy(&words[(block * kBlock + col) / kWordCols], &unit, sizeof(unit));
    }
  }
};

inline constexpr uint32_t kLowNibbles = 0x0F0F0F0F;

// Twice each FP4 value is an integer from -12 to 12. x86 multiplies unsigned bytes by signed ones, so it adds this.
inline constexpr int kUnsignedOffset = 12;

template <int kOffset>
inline constexpr std::array<int8_t, 16> kDoubledE2m1 = [] {
  std::array<int8_t, 16> table{};
  for (uint32_t code = 0; code < table.size(); ++code)
    table[code] = static_cast<int8_t>(2 * decode(code, e2m1()) + kOffset);
  return table;
}();

// A unit's first word holds its even columns and the second its odd ones: the low and the high nibbles.
struct Int8Chunk {
  static constexpr int kWordCols = 4;
  static constexpr Needs kNeeds{
      .formats = Bf16Chunk::kNeeds.formats, .dtypes = kAnyFloat.dtypes, .input_quant = {InputQuant::kInt8}};
  static constexpr int kMostBlocks = kChunk / block_size(Format::kNvfp4);

  std::array<uint32_t, kChunk / kWordCols> words;
  std::array<float, kMostBlocks> scales;     // Halved, since the weights are doubled.
  std::array<uint32_t, kMostBlocks> starts;  // What a block's sum starts from, to cancel the weights' offset.

  template <int kBlock>
  [[gnu::always_inline]] void set_block(int64_t block, const float* values) {
    using Units [[gnu::vector_size(16)]] = int8_t;
    constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
    int32_t largest_bits = 0;
#pragma GCC unroll 1
    for (int col = 0; col < kBlock; ++col) largest_bits = std::max(largest_bits, magnitude_bits(values[col]));
    const float largest = float_from_bits(largest_bits);
    const float factor = largest >= kInt8LeastMagnitude ? 127 / largest : 0;
    scales[block] = is_finite(largest) ? largest * (0.5F / 127) : float_from_bits(kFloatNanBits);

    std::array<int8_t, kBlock> codes{};
#pragma GCC unroll 1
    for (int col = 0; col < kBlock; ++col)
      codes[col] = static_cast<int8_t>(float_bits(values[col] * factor + kRounder));
    uint32_t* const first = &words[block * kBlock / kWordCols];
    for (int col = 0; col < kBlock; col += sizeof(Units)) {
      Units units;
      std::memcpy(&units, &codes[col], sizeof(units));
      units = __builtin_shufflevector(units, units, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
      std::memcpy(first + col / kWordCols, &units, sizeof(units));
    }
  }
};

}  // namespace blockscale::cpu
