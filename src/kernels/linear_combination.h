// A GEMM's general epilogue: output = alpha * value + beta * c.
#pragma once

#include <cstdint>

#include "formats/dtype.h"

namespace blockscale {

struct LinearCombination {
  float alpha = 1;
  float beta = 0;
  const void* c = nullptr;  // Not read if beta is 0. It may be the output itself.
  int64_t c_stride = 0;     // In elements.
  DType dtype{};            // The output and c have this type.

  // Whether it only rounds to the type of the activations, as the kernels' fast stores do.
  constexpr bool is_plain(DType activations) const { return alpha == 1 && beta == 0 && dtype == activations; }
};

}  // namespace blockscale
