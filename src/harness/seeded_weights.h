// Weights from a seed, in place of trained ones.
#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/model/layer.h"
#include "harness/presets.h"

namespace blockscale {

// Matrices of one shape that differ in every place, without biases. Rows are contiguous.
struct SeededMatrices {
  std::vector<std::vector<uint8_t>> storage;
  std::vector<Linear> linears;
};

// Their values have about that deviation.
SeededMatrices seeded_matrices(Format format, int64_t rows, int64_t cols, int64_t count, double deviation,
                               uint64_t seed);

// For inputs of variance 1, gate and up reach gpt-oss's clamp now and then, and the output is of order 1.
Layer seeded_layer(const Preset& model);

}  // namespace blockscale
