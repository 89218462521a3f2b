// Well-known models' MoE layers.
#pragma once

#include <string>
#include <string_view>
#include <vector>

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

  bool operator==(const Preset&) const = default;
};

std::vector<std::string> preset_names();
const Preset& find_preset(std::string_view name);

}  // namespace blockscale
