// A matrix of opaque elements at any strides and alignment: a slice or a transpose of a tensor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>

namespace blockscale {

// Rows first, first + step, and so on.
struct RowRange {
  int64_t first = 0;
  int64_t step = 1;
  int64_t count = 0;
};

// How many rows to handle at once, so that memory does not grow with a tensor.
constexpr int64_t rows_per_chunk(int64_t row_bytes) {
  constexpr int64_t kChunkBytes = int64_t{16} << 20;
  return std::max<int64_t>(1, kChunkBytes / std::max<int64_t>(1, row_bytes));
}

struct Strided {
  const uint8_t* data = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t element_bytes = 1;  // 1, 2 or 4.
  int64_t row_stride_bytes = 0;
  int64_t col_stride_bytes = 1;

  // Matrix `index` of a contiguous stack.
  static Strided in_stack(const uint8_t* stack, int64_t index, int64_t rows, int64_t cols, int64_t element_bytes) {
    return {
        stack + index * rows * cols * element_bytes, rows, cols, element_bytes, cols * element_bytes, element_bytes};
  }

  int64_t row_bytes() const { return cols * element_bytes; }
  bool has_contiguous_rows() const { return col_stride_bytes == element_bytes; }
  Strided transposed() const { return {data, cols, rows, element_bytes, col_stride_bytes, row_stride_bytes}; }
  Strided slice(const RowRange& range) const {
    return {data + range.first * row_stride_bytes, range.count,     cols, element_bytes,
            range.step * row_stride_bytes,         col_stride_bytes};
  }

  // From the first element to the last.
  std::span<const uint8_t> extent() const {
    if (rows == 0 || cols == 0) return {};
    return {data, static_cast<size_t>((rows - 1) * row_stride_bytes + (cols - 1) * col_stride_bytes + element_bytes)};
  }

  // Writes rows * row_bytes() bytes, row-major.
  void copy_to(uint8_t* out) const {
    if (has_contiguous_rows()) {
      for (int64_t row = 0; row < rows; ++row)
        std::copy_n(data + row * row_stride_bytes, row_bytes(), out + row * row_bytes());
    } else if (element_bytes == 1) {
      gather<1>(out);
    } else if (element_bytes == 2) {
      gather<2>(out);
    } else {
      gather<4>(out);
    }
  }

 private:
  // In strips, so that a transpose uses each cache line more than once.
  template <int kBytes>
  void gather(uint8_t* out) const {
    constexpr int64_t kStrip = 32;
    for (int64_t strip = 0; strip < cols; strip += kStrip) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t col = strip; col < std::min(strip + kStrip, cols); ++col) {
          std::memcpy(out + (row * cols + col) * kBytes, data + row * row_stride_bytes + col * col_stride_bytes,
                      kBytes);
        }
      }
    }
  }
};

}  // namespace blockscale
