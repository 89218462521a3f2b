// A block-scaled matrix on a device, between guard bands, with poison in every byte until it is written.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "formats/matrix.h"
#include "support/tensor.h"

namespace blockscale::test {

using Bytes = std::vector<uint8_t>;

// [rows, cols] bytes.
class GuardedBytes {
 public:
  GuardedBytes(const Device& device, int64_t rows, int64_t cols, Placement placement);

  uint8_t* data() const { return reinterpret_cast<uint8_t*>(memory_.data()) + offset_; }
  int64_t stride() const { return stride_; }

  void write(std::span<const uint8_t> bytes) const;
  // Fails the test if a byte around or between the rows has changed.
  Bytes read(std::string_view name) const;

 private:
  Device device_;
  int64_t rows_;
  int64_t cols_;
  int64_t stride_;
  int64_t offset_;
  GuardedScratch memory_;
};

struct GuardedMatrix {
  // `placement` is in bytes.
  GuardedMatrix(const Device& device, Format format, ScaleLayout layout, int64_t rows, int64_t cols,
                Placement placement = {});

  GuardedBytes codes;
  GuardedBytes scales;  // Tiled scales are one row.
  Tensor global_scale;
  // Neither view has a global scale until a test gives it one.
  OutputMatrix output;
  InputMatrix view;
};

}  // namespace blockscale::test
