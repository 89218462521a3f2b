// The matmul and the norm in plain float64. Everything is in host memory, and results are row-major and contiguous.
#pragma once

#include <span>

#include "formats/matrix.h"
#include "formats/norm.h"
#include "reference/layers.h"

namespace blockscale::reference {

// [lines, length], with the global scale applied. Strides are explicit.
Values dequantize_lines(const InputMatrix& matrix);

// A * B^T.
Values matmul(const InputMatrix& a, const InputMatrix& b);

struct Normalized {
  Values y;  // Not rounded.
  Values rsigma;
  Values mean;
};

// Rows are as long as `gamma`. `beta` may be empty. Not for NormKind::kNone.
Normalized normalize(const Norm& norm, std::span<const double> x, std::span<const double> gamma,
                     std::span<const double> beta = {});

struct NormGradients {
  Values input;
  Values gamma;
  Values beta;
};

NormGradients norm_gradients(const Norm& norm, std::span<const double> x, std::span<const double> gamma,
                             std::span<const double> grad_output);

}  // namespace blockscale::reference
