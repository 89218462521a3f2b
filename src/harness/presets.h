// Well-known models' MoE layers, with seeded weights in place of the trained ones.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/model/layer.h"
#include "ops/moe.h"

namespace blockscale {

// gpt-oss's arithmetic has the most parts: biases, a clamp, an alpha and an offset.
constexpr MoeDesc gpt_oss_layer(Format format, const MoeShape& shape) {
  return {
      .format = format, .shape = shape, .activation = {.alpha = 1.702F, .limit = 7, .up_offset = 1}, .has_bias = true};
}

// No preset has a shared expert.
struct Preset {
  std::string_view name;
  MoeDesc desc;
  Router router{.renormalize = true};

  Problem problem(DType dtype, int64_t tokens, InputQuant input_quant = {}) const {
    Problem result = problem_of(desc.with_input(dtype, input_quant));
    result.m = tokens;
    return result;
  }
};

std::vector<std::string> preset_names();
const Preset& find_preset(std::string_view name);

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
