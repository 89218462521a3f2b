// A MatrixView on a device, between guard bands, beside a copy of its bytes on the host.
#pragma once

#include "formats/matrix.h"
#include "support/guarded_matrix.h"

namespace blockscale::test {

// Contiguous, with padding scales of zero.
struct HostMatrix {
  HostMatrix(Format format, bool columnwise, ScaleLayout layout, int64_t rows, int64_t cols);

  template <class Matrix = InputMatrix>
  Matrix view() const {
    return placed<Matrix>(const_cast<uint8_t*>(codes.data()), code_bytes(shape.format, shape.cols),
                          const_cast<uint8_t*>(scales.data()), scale_cols, const_cast<float*>(&global_scale));
  }

  template <class Matrix>
  Matrix placed(uint8_t* code_data, int64_t code_stride, uint8_t* scale_data, int64_t scale_stride,
                float* global) const {
    return {shape.format,
            shape.rows,
            shape.cols,
            code_data,
            code_stride,
            scale_data,
            scale_stride,
            shape.scale_layout,
            {has_global_scale(shape.format) ? global : nullptr, shape.global_scale.divides},
            shape.columnwise};
  }

  InputMatrix shape;
  int64_t scale_rows = 1;
  int64_t scale_cols = 0;
  Bytes codes;
  Bytes scales;
  float global_scale = 1;
};

class DeviceMatrix {
 public:
  // Only the global scale is written. Placements are in bytes.
  DeviceMatrix(const Device& device, HostMatrix matrix, Placement of_codes = {}, Placement of_scales = {});

  void upload() const;
  HostMatrix download(std::string_view name) const;

  template <class Matrix>
  Matrix view() const {
    return host.placed<Matrix>(codes_.data(), codes_.stride(), scales_.data(), scales_.stride(),
                               global_scale_.as<float>());
  }

  HostMatrix host;

 private:
  GuardedBytes codes_;
  GuardedBytes scales_;
  Tensor global_scale_;
};

}  // namespace blockscale::test
