// What a model's config says about the way that we quantized it.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "checkpoint/model/module_rules.h"

namespace blockscale {

// A config has this key if the experts came from stacks that are not their family's own. In a family that we know,
// those are the ones that transformers has in memory, which it reads whatever the rest of the names are.
inline constexpr std::string_view kWereStackedKey = "experts_were_stacked";

struct QuantizationConfig {
  Json section;   // config.json's "quantization_config".
  Json modelopt;  // ModelOpt's hf_quant_config.json, or null in another dialect.
  // At most one of these is set, if some loader would misread the model. The first is for a dialect that the user
  // named, which is written as it is. The second says that the config has been made to stop that loader.
  std::optional<std::string> warning;
  std::optional<std::string> note;
};

// `modules` are all those with a matrix, quantized or not.
QuantizationConfig quantization_config(const Config& config, std::span<const Module> modules, Dialect dialect,
                                       bool is_named);

}  // namespace blockscale
