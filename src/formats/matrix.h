// Views of block-scaled matrices. Only a Linear owns anything.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "formats/format.h"

namespace blockscale {

// It is kept as it was stored, since a divisor's reciprocal would round.
struct GlobalScale {
  float value = 1;
  bool divides = false;

  constexpr double multiplier() const { return divides ? 1.0 / value : value; }
};

// A global scale that lies in the same memory as its matrix's codes, so that only that device may read it.
template <class Float>
struct StoredGlobalScale {
  Float* address = nullptr;  // Null means 1.
  bool divides = false;

  constexpr GlobalScale read() const { return {address != nullptr ? *address : 1, divides}; }

  // A double's two reciprocals lose far less than half of a float's last place, so a divisor comes back as it was.
  BLOCKSCALE_HOST_DEVICE void write(double multiplier) const {
    const auto value = static_cast<float>(divides ? 1 / multiplier : multiplier);
    if (address != nullptr) memcpy(address, &value, sizeof value);
  }
};

// A matrix of [rows, cols]. No pointer need be aligned.
//
// A line is what blocks lie along: a row, or with `columnwise` a column, whose last block may be short.
template <class Byte, class Global>
struct MatrixView {
  Format format = Format::kNvfp4;
  int64_t rows = 0;
  int64_t cols = 0;
  Byte* codes = nullptr;
  int64_t codes_stride_bytes = 0;
  Byte* scales = nullptr;
  int64_t scales_stride_bytes = 0;  // Only the linear layout has one.
  ScaleLayout scale_layout = ScaleLayout::kLinear;
  Global global_scale;
  bool columnwise = false;  // Only training's MXFP8 operands set it.

  constexpr int64_t lines() const { return columnwise ? cols : rows; }
  constexpr int64_t length() const { return columnwise ? rows : cols; }
  constexpr int64_t blocks() const { return blocks_in(format, length()); }

  constexpr int64_t row_scale_bytes() const { return blocks() * bytes_per_scale(format); }

  constexpr Byte* row_codes(int64_t row) const { return codes + row * codes_stride_bytes; }
  constexpr Byte* codes_at(int64_t row, int64_t col) const { return row_codes(row) + code_bytes(format, col); }
  // For linear scales of a matrix that is not columnwise.
  constexpr Byte* scales_at(int64_t row, int64_t col) const {
    return scales + row * scales_stride_bytes + col / block_size(format) * bytes_per_scale(format);
  }
  constexpr uint32_t code(int64_t line, int64_t at) const {
    return columnwise ? *codes_at(at, line) : code_at(row_codes(line), at, format);
  }

  // Linear scales have the codes' own orientation. Tiled ones always go by line, as the tensor cores want them. These
  // two are for scales of one byte.
  constexpr int64_t scale_offset(int64_t line, int64_t block) const {
    if (scale_layout != ScaleLayout::kLinear) return tiled_scale_offset(line, block, blocks());
    return columnwise ? block * scales_stride_bytes + line : line * scales_stride_bytes + block;
  }
  constexpr Byte& scale(int64_t line, int64_t block) const { return scales[scale_offset(line, block)]; }
};

// Weights as checkpoints hold them. Only packing takes one whose codes or scales are on a GPU.
using ScaledMatrix = MatrixView<const uint8_t, GlobalScale>;
// The operands of a call, in its device's memory.
using InputMatrix = MatrixView<const uint8_t, StoredGlobalScale<const float>>;
using OutputMatrix = MatrixView<uint8_t, StoredGlobalScale<float>>;

// The value of a block's scale, in any format. `scales` are those of its row.
BLOCKSCALE_HOST_DEVICE inline float scale_in_row(Format format, const uint8_t* scales, int64_t block) {
  if (!has_float_scales(format)) return decode_scale(scales[block], format);
  float scale = 0;
  memcpy(&scale, scales + block * sizeof scale, sizeof scale);
  return scale;
}

inline float scale_of(const ScaledMatrix& matrix, int64_t row, int64_t block) {
  if (!has_float_scales(matrix.format)) return decode_scale(matrix.scale(row, block), matrix.format);
  return scale_in_row(matrix.format, matrix.scales_at(row, 0), block);
}

// The same bytes under another kind of view. The caller sets the global scale.
template <class To, class From>
constexpr To view_as(const From& from, decltype(To::global_scale) global_scale = {}) {
  return {from.format,
          from.rows,
          from.cols,
          from.codes,
          from.codes_stride_bytes,
          from.scales,
          from.scales_stride_bytes,
          from.scale_layout,
          global_scale,
          from.columnwise};
}

// An operand for the CPU. It points into `matrix`.
constexpr InputMatrix as_input(const ScaledMatrix& matrix) {
  return view_as<InputMatrix>(matrix, {&matrix.global_scale.value, matrix.global_scale.divides});
}

// y = x * weight^T + bias
struct Linear {
  ScaledMatrix weight;
  std::vector<float> bias;                  // [weight.rows], or empty.
  std::shared_ptr<const void> kept_scales;  // It keeps any copy of the scales that `weight` views.
};

struct Expert {
  Linear gate;  // It has no rows if the expert has no gate.
  Linear up;
  Linear down;
};

}  // namespace blockscale
