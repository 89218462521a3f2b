#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cli/report/output.h"
#include "formats/activation.h"
#include "formats/input_quant.h"

namespace blockscale::cli {

// Exactly one of `checkpoint` and `model` is given.
struct RunOptions {
  std::optional<std::string> checkpoint;
  std::optional<std::string> model;
  std::optional<int64_t> layer;
  std::optional<std::string> input;
  std::optional<std::string> output;
  std::optional<int64_t> tokens;
  InputQuant input_quant = InputQuant::kAsGiven;
  std::optional<ActivationFunction> hidden_act;
  std::string device = "auto";
  bool json = false;
};

ExitStatus run(const RunOptions& options);

}  // namespace blockscale::cli
