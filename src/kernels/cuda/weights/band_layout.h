// The GPUs' packed FP4 and FP8 weights, for every batch size. docs/internals/layouts.md draws the layout.
//
// One group (expert) is a header, the biases, then [band of 64 rows][chunk of 64 k]. A chunk is its codes and then
// its scales, so any run of a band's chunks is one bulk copy.
//
// Rows go in pairs, which are rows g and g + 8 of an MMA fragment: a thread holds a gate beside its up. Thread t of
// the pair's quad owns 16 bytes of a plane, a word per k16 step, whose bits are placed for the fewest instructions to
// decode. FP4 has one plane. FP8 has one for the even rows and one for the odd.
//
// Float scales cannot be folded into 16-bit weights exactly, so they multiply the accumulators. Those of whole rows
// follow the biases. Those of tiles are a chunk's scales: eight floats, [half of the band][block][even or odd rows].
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/packing.h"

namespace blockscale::cuda::bands {

inline constexpr int kBandRows = 64;
inline constexpr int kChunkK = 64;
inline constexpr int kChunkSteps = kChunkK / 16;
inline constexpr int kPlaneBytes = kBandRows * kChunkK / 2;
inline constexpr int kHeaderBytes = 128;

// A pair's scales are words of two blocks: bytes 0 and 1 are the even row's, bytes 2 and 3 the odd row's.
constexpr int pair_scale_bytes(Format format) { return 2 * kChunkK / block_size(format); }
constexpr int planes(Format format) { return is_fp4(format) ? 1 : 2; }
constexpr int chunk_bytes(Format format) {
  const int scale_bytes = has_float_scales(format) ? 8 * int{sizeof(float)} : kBandRows / 2 * pair_scale_bytes(format);
  return planes(format) * kPlaneBytes + scale_bytes;
}

// Pairs lie in the order 0, 1, 3, 2. That is free of bank conflicts whether a thread reads one pair or two adjacent.
constexpr int codes_offset(int pair, int t) { return (pair ^ (pair >> 1 & 1)) * 64 + t * 16; }
constexpr int scales_offset(Format format, int pair) {
  return planes(format) * kPlaneBytes + pair * pair_scale_bytes(format);
}
constexpr int tile_scales_offset(int pair, int block) { return 2 * kPlaneBytes + pair / 16 * 16 + block * 8; }
constexpr int scale_byte_index(int row, int block) { return block / 2 * 4 + row % 2 * 2 + block % 2; }

struct alignas(16) Header {
  // What the sums of the even and the odd rows are multiplied by: the global scale times 2^exponent.
  std::array<float, 2> multipliers;
  std::array<int32_t, 2> exponents;
};

constexpr int64_t row_floats_bytes(int64_t rows) { return round_up(rows, kBandRows) * int64_t{sizeof(float)}; }
constexpr int64_t row_scales_offset(int64_t rows, bool has_bias) {
  return kHeaderBytes + (has_bias ? row_floats_bytes(rows) : 0);
}
constexpr int64_t bands_offset(Format format, int64_t rows, bool has_bias) {
  return row_scales_offset(rows, has_bias) + (has_float_scales(format) ? row_floats_bytes(rows) : 0);
}
constexpr int64_t band_bytes(Format format, int64_t k) { return ceil_div(k, kChunkK) * chunk_bytes(format); }
constexpr OddRowOffsets odd_row_offsets(const GroupShape& shape) {
  const int64_t first_band = bands_offset(shape.format, shape.rows, shape.has_bias);
  return {kHeaderBytes, first_band, first_band + ceil_div(shape.rows, kBandRows) * band_bytes(shape.format, shape.k)};
}

// Where the sign, exponent and mantissa bits of fragment register r lie in each half of a code word. Registers 0 and 2
// are the even row's; 0 and 1 hold k = 2t and 2t + 1, 2 and 3 hold k = 2t + 8 and 2t + 9.
constexpr std::array<std::array<int, 4>, 4> code_bits(DType type) {
  if (type == DType::kBf16) return {{{15, 8, 7, 6}, {12, 5, 4, 3}, {9, 2, 1, 0}, {10, 14, 13, 11}}};
  return {{{15, 11, 10, 9}, {12, 8, 7, 6}, {14, 5, 4, 3}, {13, 2, 1, 0}}};
}

// Stops the compiler from rewriting a sequence into a longer one.
BLOCKSCALE_HOST_DEVICE inline uint32_t opaque(uint32_t value) {
  asm("" : "+r"(value));
  return value;
}

// A code word as four pairs of 16-bit floats, in nine instructions. E2M1's bits become the lowest exponent bits and
// the highest mantissa bit, so each is worth its element times 2^-126 in BF16 and 2^-14 in FP16.
template <DType kType>
BLOCKSCALE_HOST_DEVICE inline std::array<uint32_t, 4> spread_codes(uint32_t word) {
  if constexpr (kType == DType::kBf16) {
    constexpr uint32_t kKeep = 0x81C081C0;
    // Bits 14 and 13 move to 8 and 7, and bit 10 to 15. Bit 11 lands on 5, and adding 0x20 carries it into 6.
    const uint32_t last = opaque(word & 0x6C006C00);
    // The second term overflows to nothing. It keeps this a multiplication, off the integer pipe that the masks fill.
    const uint32_t raised = opaque(last * (32 + (1 << 22)) + 0x00200020);
    return {word & kKeep, word << 3 & kKeep, word << 6 & kKeep, ((last >> 6) + raised) & kKeep};
  } else {
    constexpr uint32_t kKeep = 0x8E008E00;
    // One multiplication moves the sign and the magnitude by different distances.
    return {word & kKeep, word << 3 & kKeep, opaque(word & 0x40384038) * (2 + 64) & kKeep,
            opaque(word & 0x20072007) * (4 + 512) & kKeep};
  }
}

// Which k of its step each byte of thread t's FP8 word holds.
constexpr int fp8_k(int t, int byte) { return 2 * t + byte / 2 + (byte % 2 == 0 ? 8 : 0); }

// Bytes 1 and 3 of a word as a pair of 16-bit floats. Each is worth its E4M3 element times 2^-120 in BF16 and 2^-8 in
// FP16, or its E5M2 element times 2^-112 and 1.
template <Format kFormat, DType kType>
BLOCKSCALE_HOST_DEVICE inline uint32_t spread_high_bytes(uint32_t word) {
  constexpr int kShift = (kType == DType::kBf16 ? 8 : 5) - element_of(kFormat).exponent_bits;
  return (word & 0x80008000) | (word & 0x7F007F00) >> kShift;
}

// A step's four fragment registers, before scaling, from its word in each plane.
template <Format kFormat, DType kType>
BLOCKSCALE_HOST_DEVICE inline std::array<uint32_t, 4> spread_step(uint32_t first, uint32_t last) {
  if constexpr (is_fp4(kFormat)) {
    return spread_codes<kType>(first);
  } else {
    return {spread_high_bytes<kFormat, kType>(first), spread_high_bytes<kFormat, kType>(last),
            spread_high_bytes<kFormat, kType>(first << 8), spread_high_bytes<kFormat, kType>(last << 8)};
  }
}

// One block of a scale word as two 16-bit floats: the even row's multiplier in the low half, the odd row's in the high.
template <Format kFormat, DType kType>
BLOCKSCALE_HOST_DEVICE inline uint32_t spread_scales(uint32_t word, int block) {
  if constexpr (kFormat == Format::kNvfp4 && kType == DType::kBf16) {
    const uint32_t shifted = block == 0 ? word << 4 : word >> 4;
#ifdef __CUDA_ARCH__
    uint32_t scales = 0;  // With two constants the compiler would spend two instructions.
    asm("lop3.b32 %0, %1, 0x0FF00FF0, 0x70007000, 0xEA;" : "=r"(scales) : "r"(shifted));
    return scales;
#else
    return (shifted & 0x0FF00FF0) | 0x70007000;
#endif
  } else {
    return (block == 0 ? word << 7 : word >> 1) & 0x7F807F80;
  }
}

// The two 16-bit floats that turn spread E4M3 codes into their elements.
constexpr uint32_t fp8_gain(DType type) { return type == DType::kBf16 ? 0x7B807B80 : 0x5C005C00; }

// Where thread t's word of a row's k16 step lies in its band. FP4's two rows of a pair share their words.
constexpr int64_t step_word_offset(Format format, int64_t row, int64_t step, int t) {
  return step / kChunkSteps * chunk_bytes(format) + row % planes(format) * kPlaneBytes +
         codes_offset(static_cast<int>(row % kBandRows / 2), t) + step % kChunkSteps * 4;
}

// From a step's 16 FP8 codes to thread t's word, and back.
constexpr uint32_t fp8_word(const uint8_t* codes, int t) {
  uint32_t word = 0;
  for (int byte = 0; byte < 4; ++byte) word |= uint32_t{codes[fp8_k(t, byte)]} << 8 * byte;
  return word;
}

constexpr void restore_fp8_word(uint32_t word, int t, uint8_t* codes) {
  for (int byte = 0; byte < 4; ++byte) codes[fp8_k(t, byte)] = static_cast<uint8_t>(word >> 8 * byte);
}

// Of a block of 32. The kernels would decode a NaN or an infinity as a number.
constexpr bool holds_only_numbers(const uint8_t* codes, Element element) {
  uint8_t largest = 0;
  for (int at = 0; at < 32; ++at) largest = std::max<uint8_t>(largest, codes[at] & 0x7F);
  return largest <= element.max_code;
}

extern const Packing kPacking;
extern const Packing kPackingWithOddRows;
extern const Packing kFloatScalePacking;

constexpr const Packing* packing_for(Format format) {
  return has_float_scales(format) ? &kFloatScalePacking : &kPacking;
}

}  // namespace blockscale::cuda::bands
