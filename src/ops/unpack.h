// From packed weights back to a checkpoint's layout.
#pragma once

#include <cstdint>

#include "ops/plan.h"

namespace blockscale {

// A caller's matrix in host memory, to be written a row at a time.
class HostOutput {
 public:
  explicit HostOutput(const OutputMatrix& matrix);

  const OutputMatrix& matrix() const { return matrix_; }
  uint8_t* codes(int64_t row, int64_t col) const { return matrix_.codes_at(row, col); }
  uint8_t* scales(int64_t row, int64_t col) const { return matrix_.scales_at(row, col); }
  // In the matrix's own sense, which may be the other one.
  void set_multiplier(double multiplier) const;

 private:
  OutputMatrix matrix_;
};

// blockscale_weights_unpack documents the arguments.
void unpack(const PackedWeights& weights, int64_t index, const HostOutput& output, float* bias);

}  // namespace blockscale
