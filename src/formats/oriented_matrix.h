// A block-scaled matrix whose blocks lie along its rows or down its columns, as training needs.
#pragma once

#include <cstdint>

#include "formats/matrix.h"

namespace blockscale {

// A line is what blocks lie along: a row, or with `columnwise` a column, whose last block may be short.
template <class Byte>
struct OrientedMatrix {
  Format format = Format::kMxfp8E4m3;
  bool columnwise = false;  // MXFP8 only.
  int64_t rows = 0;
  int64_t cols = 0;
  Byte* codes = nullptr;
  int64_t codes_stride_bytes = 0;
  Byte* scales = nullptr;
  int64_t scales_stride_bytes = 0;  // Linear layout only.
  ScaleLayout scale_layout = ScaleLayout::kLinear;
  const float* global_scale = nullptr;  // NVFP4; it lies beside the codes. Null means 1.
  bool global_scale_divides = false;

  constexpr int64_t lines() const { return columnwise ? cols : rows; }
  constexpr int64_t length() const { return columnwise ? rows : cols; }
  constexpr int64_t blocks() const { return format == Format::kNvfp4 ? length() / 16 : ceil_div(length(), 32); }

  constexpr Byte* codes_at(int64_t row, int64_t col) const {
    return codes + row * codes_stride_bytes + code_bytes(format, col);
  }
  constexpr uint32_t code(int64_t line, int64_t at) const {
    return columnwise ? *codes_at(at, line) : code_at(codes_at(line, 0), at, format);
  }
  // Linear scales have the codes' own orientation. Tiled ones always go by line, as the tensor cores want them.
  constexpr Byte& scale(int64_t line, int64_t block) const {
    if (scale_layout != ScaleLayout::kLinear) return scales[tiled_scale_offset(line, block, blocks())];
    return scales[columnwise ? block * scales_stride_bytes + line : line * scales_stride_bytes + block];
  }
  constexpr GlobalScale read_global_scale() const {
    return {global_scale != nullptr ? *global_scale : 1, global_scale_divides};
  }
};

using InputMatrix = OrientedMatrix<const uint8_t>;
using OutputMatrix = OrientedMatrix<uint8_t>;

}  // namespace blockscale
