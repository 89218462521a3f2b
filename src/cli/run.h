#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cli/output.h"
#include "formats/activations.h"

namespace blockscale::cli {

// Exactly one of `checkpoint` and `model` is given.
struct RunOptions {
  std::optional<std::string> checkpoint;
  std::optional<std::string> model;
  std::optional<int64_t> layer;
  std::optional<std::string> input;
  std::optional<std::string> output;
  std::optional<int64_t> tokens;
  Activations activations = Activations::kAsGiven;
  std::string device = "auto";
  bool json = false;
};

ExitStatus run(const RunOptions& options);

}  // namespace blockscale::cli
