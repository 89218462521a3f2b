// Plain float64 operations on weights as checkpoints hold them: what every back end is checked against.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "formats/input_quant.h"
#include "formats/layer.h"
#include "formats/matrix.h"
#include "formats/weight_rounding.h"

namespace blockscale::reference {

// Matrices are row-major and contiguous.
using Values = std::vector<double>;

// What a product does to its operands before it multiplies them. Only NVFP4 weights are rounded, and only on a GPU,
// so INT8 weights also mean that device's blocks of activations.
struct Quantizing {
  // NOLINTNEXTLINE(google-explicit-constructor): most products leave their weights alone.
  Quantizing(InputQuant of_input = {}, WeightRounding of_weights = {}, StaticScales scales = {})
      : input(of_input), weights(of_weights), static_scales(scales) {}

  InputQuant input;
  WeightRounding weights;
  StaticScales static_scales;
};

// [rows, cols], with the global scale applied.
Values dequantize(const ScaledMatrix& matrix, WeightRounding rounding = {});

// [m, k] to [m, n].
Values linear(const Linear& linear, std::span<const double> input, Quantizing quantizing = {});

// Negative sizes count as 0, the groups are cut off at m, and rows after the last group are zeros.
Values grouped_linear(std::span<const Linear> linears, std::span<const int32_t> group_sizes,
                      std::span<const double> input, Quantizing quantizing = {});

struct SharedExpert {
  std::span<const double> weights;  // One for each token. Empty means 1.
  std::optional<float> limit;       // By default the routed experts'.
  WeightRounding rounding = WeightRounding::kNone;
};

// `experts` holds the routed experts, then the shared one if the shape has one. An id outside the layer adds nothing.
// On a GPU, quantized activations are made from values of `dtype`, so then the hidden ones are first rounded to it.
Values moe(const MoeShape& shape, const ExpertActivation& activation, std::span<const Expert> experts,
           std::span<const double> input, std::span<const int64_t> topk_ids, std::span<const double> topk_weights,
           Quantizing quantizing = {}, DType dtype = DType::kBf16, const SharedExpert& shared = {});

// |got - want| / |want| in the L2 norm. Infinite if `got` holds a NaN; 0 if both are all zeros.
double relative_error(std::span<const double> got, std::span<const double> want);

}  // namespace blockscale::reference
