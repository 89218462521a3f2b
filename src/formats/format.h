// The block-scaled formats and the two layouts of their scales.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "formats/elements.h"

namespace blockscale {

// The values of both enums are the C API's.
enum class Format : int32_t { kNvfp4 = 1, kMxfp4, kMxfp8E4m3, kMxfp8E5m2, kFp8 };
enum class ScaleLayout : int32_t { kLinear, kTiled128x4 };

// The formats with a byte of scale for each block. Every operation takes these.
inline constexpr std::array kFormats{Format::kNvfp4, Format::kMxfp4, Format::kMxfp8E4m3, Format::kMxfp8E5m2};
// Packed weights may also be FP8 with float scales. A checkpoint has one for a whole matrix, a row or a tile. We repeat
// it for each block that it covers, so that rows and columns can be cut as in any other format.
inline constexpr std::array kWeightFormats{Format::kNvfp4, Format::kMxfp4, Format::kMxfp8E4m3, Format::kMxfp8E5m2,
                                           Format::kFp8};

enum class ScaleType : uint8_t { kE8m0, kE4m3, kF32 };

// All that defines a format. One scale serves a block of block_rows x block_cols elements.
struct FormatInfo {
  const char* name;
  Element element;
  int block_rows;
  int block_cols;
  ScaleType scale_type;
  bool has_global_scale;  // One float multiplies the whole matrix.

  constexpr int bits() const { return 1 + element.exponent_bits + element.mantissa_bits; }
};

// The table of formats. It is a function, because device code cannot refer to a constant of class type.
constexpr FormatInfo info_of(Format format) {
  switch (format) {
    case Format::kNvfp4: return {"nvfp4", e2m1(), 1, 16, ScaleType::kE4m3, true};
    case Format::kMxfp4: return {"mxfp4", e2m1(), 1, 32, ScaleType::kE8m0, false};
    case Format::kMxfp8E4m3: return {"mxfp8", e4m3(), 1, 32, ScaleType::kE8m0, false};
    case Format::kMxfp8E5m2: return {"mxfp8_e5m2", e5m2(), 1, 32, ScaleType::kE8m0, false};
    case Format::kFp8: return {"fp8", e4m3(), 1, 32, ScaleType::kF32, false};
  }
  return {"unknown", e4m3(), 1, 32, ScaleType::kE8m0, false};  // An error may have to name a caller's bad value.
}

// The helpers below and MatrixView take these for granted, so a format that differs needs more than its row.
static_assert(std::ranges::all_of(kWeightFormats, [](Format format) {
  const FormatInfo info = info_of(format);
  return info.block_rows == 1 && (info.block_cols == 16 || info.block_cols == 32) &&
         (info.bits() == 4 || info.bits() == 8);
}));

constexpr std::string_view name_of(Format format) { return info_of(format).name; }
constexpr Element element_of(Format format) { return info_of(format).element; }
constexpr int block_size(Format format) { return info_of(format).block_cols; }
constexpr ScaleType scale_type_of(Format format) { return info_of(format).scale_type; }
constexpr bool has_global_scale(Format format) { return info_of(format).has_global_scale; }
constexpr bool is_fp4(Format format) { return info_of(format).bits() == 4; }
constexpr bool has_float_scales(Format format) { return scale_type_of(format) == ScaleType::kF32; }
constexpr int bytes_per_scale(Format format) { return has_float_scales(format) ? 4 : 1; }
constexpr int64_t code_bytes(Format format, int64_t elements) { return is_fp4(format) ? elements / 2 : elements; }

// Calls visit(std::integral_constant<Format, format>{}), to turn a checked run-time format into a template argument.
template <class Visit>
constexpr auto with_format(Format format, Visit visit) {
  switch (format) {
    case Format::kNvfp4: return visit(std::integral_constant<Format, Format::kNvfp4>{});
    case Format::kMxfp4: return visit(std::integral_constant<Format, Format::kMxfp4>{});
    case Format::kMxfp8E4m3: return visit(std::integral_constant<Format, Format::kMxfp8E4m3>{});
    case Format::kMxfp8E5m2: return visit(std::integral_constant<Format, Format::kMxfp8E5m2>{});
    case Format::kFp8: break;
  }
  __builtin_unreachable();
}

// The same for any of kWeightFormats.
template <class Visit>
constexpr auto with_weight_format(Format format, Visit visit) {
  return format == Format::kFp8 ? visit(std::integral_constant<Format, Format::kFp8>{}) : with_format(format, visit);
}

// How many blocks cover `length` elements. Each divisor is a constant, since a GPU divides slowly by any other.
constexpr int64_t blocks_in(Format format, int64_t length) {
  return block_size(format) == 16 ? ceil_div(length, 16) : ceil_div(length, 32);
}

constexpr float decode_scale(uint32_t byte, Format format) {
  switch (scale_type_of(format)) {
    case ScaleType::kE8m0: return decode_e8m0(byte);
    case ScaleType::kE4m3: return decode(byte, e4m3());
    case ScaleType::kF32: break;
  }
  __builtin_unreachable();
}

// FP4 keeps element 2j in the low nibble of byte j.
constexpr uint32_t code_at(const uint8_t* row, int64_t col, Format format) {
  return is_fp4(format) ? row[col / 2] >> (col % 2 * 4) & 0xFU : row[col];
}

// The tiled layout is what Blackwell's tensor cores read: 512-byte tiles of 128 rows by 4 blocks, padded with zeros.
constexpr int64_t tiled_scale_offset(int64_t row, int64_t block, int64_t blocks_per_row) {
  const int64_t tile = row / 128 * ceil_div(blocks_per_row, 4) + block / 4;
  return 512 * tile + 16 * (row % 32) + 4 * (row % 128 / 32) + block % 4;
}

// Only the linear layout has a stride.
constexpr int64_t scale_offset(ScaleLayout layout, int64_t stride_bytes, int64_t row, int64_t block,
                               int64_t blocks_per_row) {
  return layout == ScaleLayout::kLinear ? row * stride_bytes + block : tiled_scale_offset(row, block, blocks_per_row);
}

// How many rows of scales a layout stores, and how many scales in each, padding included.
constexpr int64_t padded_rows(ScaleLayout layout, int64_t rows) {
  return layout == ScaleLayout::kLinear ? rows : round_up(rows, 128);
}

constexpr int64_t padded_blocks(ScaleLayout layout, int64_t blocks_per_row) {
  return layout == ScaleLayout::kLinear ? blocks_per_row : round_up(blocks_per_row, 4);
}

constexpr int64_t scale_bytes(ScaleLayout layout, int64_t rows, int64_t blocks_per_row) {
  return padded_rows(layout, rows) * padded_blocks(layout, blocks_per_row);
}

}  // namespace blockscale
