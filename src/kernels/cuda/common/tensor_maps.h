// The kernels' tensor maps, from the TMA planner. A box is a stage's K of some lines.
#pragma once

#include <cstdint>

#include "arch/device.h"
#include "arch/tma/tensor_map.h"

namespace blockscale::cuda {

// [batch][row][col]. A map counts columns in bytes, but spread FP4 in elements.
struct MappedRows {
  const void* data;
  int64_t rows;
  int64_t row_bytes;
  int64_t stride_bytes;
  bool spread = false;
  int64_t batches = 1;
  int64_t batch_stride_bytes = 0;
};

// For copy_box.
tma::TensorMap box_map(const MappedRows& rows, int lines, int line_bytes, const Device& device);
// For copy_four_rows.
tma::TensorMap gather_map(const MappedRows& rows, int line_bytes, const Device& device);

}  // namespace blockscale::cuda
