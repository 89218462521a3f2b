// Plain float64 operations on weights as checkpoints hold them: what every back end is checked against.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "formats/input_quant.h"
#include "formats/layer.h"
#include "formats/matrix.h"

namespace blockscale::reference {

// Matrices are row-major and contiguous.
using Values = std::vector<double>;

// [rows, cols], with the global scale applied.
Values dequantize(const ScaledMatrix& matrix);

// [m, k] to [m, n].
Values linear(const Linear& linear, std::span<const double> input, InputQuant input_quant = {});

// Negative sizes count as 0, the groups are cut off at m, and rows after the last group are zeros.
Values grouped_linear(std::span<const Linear> linears, std::span<const int32_t> group_sizes,
                      std::span<const double> input, InputQuant input_quant = {});

struct SharedExpert {
  std::span<const double> weights;  // One for each token. Empty means 1.
  std::optional<float> limit;       // By default the routed experts'.
};

// `experts` holds the routed experts, then the shared one if the shape has one. An id outside the layer adds nothing.
// Block-scaled activations are made from values of `dtype`, so then the hidden ones are first rounded to it.
Values moe(const MoeShape& shape, const ExpertActivation& activation, std::span<const Expert> experts,
           std::span<const double> input, std::span<const int64_t> topk_ids, std::span<const double> topk_weights,
           InputQuant input_quant = {}, DType dtype = DType::kBf16, const SharedExpert& shared = {});

// |got - want| / |want| in the L2 norm. Infinite if `got` holds a NaN; 0 if both are all zeros.
double relative_error(std::span<const double> got, std::span<const double> want);

}  // namespace blockscale::reference
