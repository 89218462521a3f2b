// The checks that every operation makes of its pointers, without reading through them.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "formats/dtype.h"
#include "formats/input_quant.h"
#include "formats/matrix.h"

namespace blockscale {

// A caller's [rows, cols] array. Making one checks its pointer and its stride; an empty one may be null.
class Operand {
 public:
  // A stride of 0 means contiguous. Rows must start at multiples of `alignment_bytes`, and of the element's size.
  Operand(std::string_view name, const void* data, int64_t element_bytes, int64_t rows, int64_t cols,
          int64_t stride = 0, int64_t alignment_bytes = 1);

  // In elements, and never 0 for rows that are not empty.
  int64_t stride() const { return stride_bytes_ / element_bytes_; }

  // Fails if this shares a byte with any of them. Disjoint columns of one array do not.
  void check_apart_from(std::initializer_list<Operand> others) const;

 private:
  bool overlaps(const Operand& other) const;

  std::string_view name_;
  uintptr_t begin_;
  uintptr_t end_;
  int64_t element_bytes_;
  int64_t row_bytes_;
  int64_t stride_bytes_;
};

// No two of `written` may overlap, nor any of them one of `others`.
void check_all_apart(std::span<const Operand> written, std::initializer_list<Operand> others);

// These refuse what a C caller can pass for an enum.
void check_weight_format(Format format, std::string_view what);
// It also refuses the formats that only packed weights can have, as check_matrix_shape does.
void check_format(Format format, std::string_view what);
void check_input_quant(InputQuant input_quant, Format weights);
void check_static_scale(InputQuant input_quant, float scale, std::string_view what);
void check_scale_layout(ScaleLayout layout, std::string_view what);
void check_float(DType dtype, std::string_view what);

// A length along which blocks lie: at least one block, whole blocks, and within the limit.
void check_blocked_length(int64_t length, Format format, std::string_view what);

// The format, the scale layout and the shape of a matrix to quantize or dequantize. It may be empty.
void check_matrix_shape(const ScaledMatrix& matrix);
void check_weight_shape(const ScaledMatrix& matrix);

}  // namespace blockscale
