// The block-scaled formats and the two layouts of their scales.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "formats/elements.h"

namespace blockscale {

// The values of both enums are the C API's.
enum class Format : int32_t { kNvfp4 = 1, kMxfp4, kMxfp8E4m3, kMxfp8E5m2 };
enum class ScaleLayout : int32_t { kLinear, kTiled128x4 };

inline constexpr std::array kFormats{Format::kNvfp4, Format::kMxfp4, Format::kMxfp8E4m3, Format::kMxfp8E5m2};

constexpr bool is_fp4(Format format) { return format == Format::kNvfp4 || format == Format::kMxfp4; }
constexpr int block_size(Format format) { return format == Format::kNvfp4 ? 16 : 32; }
constexpr int64_t code_bytes(Format format, int64_t elements) { return is_fp4(format) ? elements / 2 : elements; }

constexpr Element element_of(Format format) {
  if (is_fp4(format)) return e2m1();
  return format == Format::kMxfp8E4m3 ? e4m3() : e5m2();
}

constexpr float decode_scale(uint32_t byte, Format format) {
  return format == Format::kNvfp4 ? decode(byte, e4m3()) : decode_e8m0(byte);
}

// FP4 keeps element 2j in the low nibble of byte j.
constexpr uint32_t code_at(const uint8_t* row, int64_t col, Format format) {
  return is_fp4(format) ? row[col / 2] >> (col % 2 * 4) & 0xFU : row[col];
}

constexpr std::string_view name_of(Format format) {
  switch (format) {
    case Format::kNvfp4: return "nvfp4";
    case Format::kMxfp4: return "mxfp4";
    case Format::kMxfp8E4m3: return "mxfp8";
    case Format::kMxfp8E5m2: return "mxfp8_e5m2";
  }
  return "unknown";
}

// The tiled layout is what Blackwell's tensor cores read: 512-byte tiles of 128 rows by 4 blocks, padded with zeros.
constexpr int64_t tiled_scale_offset(int64_t row, int64_t block, int64_t blocks_per_row) {
  const int64_t tile = row / 128 * ceil_div(blocks_per_row, 4) + block / 4;
  return 512 * tile + 16 * (row % 32) + 4 * (row % 128 / 32) + block % 4;
}

constexpr int64_t scale_bytes(ScaleLayout layout, int64_t rows, int64_t blocks_per_row) {
  return layout == ScaleLayout::kLinear ? rows * blocks_per_row : round_up(rows, 128) * round_up(blocks_per_row, 4);
}

}  // namespace blockscale
