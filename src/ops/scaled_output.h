// A product's output, quantized by a launch that follows it.
#pragma once

#include "formats/matrix.h"
#include "ops/operand.h"
#include "ops/quantize.h"

namespace blockscale {

struct ScaledOutput {
  size_t product = 0;  // Of a matmul's.
  OutputMatrix matrix;
  Recipe recipe = Recipe::kMxRceil;
};

void check_scaled_shape(const ScaledOutput& scaled, int64_t m, int64_t n);

// Where the product leaves its values.
struct PlainOutput {
  const void* data;
  int64_t stride;
  DType dtype;
};

// Checks all that `quantize` would, so that nothing fails once the product has been launched.
QuantizeArgs checked_quantizing(ScaledOutput scaled, const PlainOutput& plain, const Operand& workspace,
                                const Device& device, void* stream);

}  // namespace blockscale
