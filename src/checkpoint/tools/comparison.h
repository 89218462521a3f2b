// How far a checkpoint's block-scaled weights lie from those that they were made from.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/tools/audit.h"
#include "checkpoint/tools/squared_error.h"

namespace blockscale {

struct MatrixError {
  std::string name;
  std::optional<int64_t> expert;  // Within a stack.
  SquaredError error;
};

struct LayerError {
  int64_t number = 0;
  SquaredError error;
};

// Both lists have the largest relative error first.
struct Comparison {
  SquaredError total;
  std::vector<LayerError> layers;  // Feed-forward layers.
  std::vector<MatrixError> matrices;
};

// Feed-forward layers are paired by number, however each side names or stacks its experts, and other weights by name.
// Fails if nothing can be paired.
Comparison compare(const Checkpoint& checkpoint, const Checkpoint& original, const Audit& audit, Findings& findings,
                   const OnProgress& on_progress);

}  // namespace blockscale
