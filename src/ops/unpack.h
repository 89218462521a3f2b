// From packed weights back to a checkpoint's layout.
#pragma once

#include <cstdint>

#include "ops/plan.h"

namespace blockscale {

// A caller's matrix with linear scales, checked, to be written a row at a time.
class LinearOutput {
 public:
  explicit LinearOutput(const OutputMatrix& matrix);

  const OutputMatrix& matrix() const { return matrix_; }
  uint8_t* codes(int64_t row, int64_t col) const { return matrix_.codes_at(row, col); }
  uint8_t* scales(int64_t row, int64_t col) const { return matrix_.scales_at(row, col); }

 private:
  OutputMatrix matrix_;
};

// blockscale_weights_unpack documents the arguments.
void unpack(const PackedWeights& weights, int64_t index, const LinearOutput& output, float* bias);

}  // namespace blockscale
