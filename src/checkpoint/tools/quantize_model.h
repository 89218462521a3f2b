#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/tools/weight_quantizer.h"

namespace blockscale {

struct QuantizedModel {
  NewModel model;  // Its pieces read from the checkpoint.
  int64_t weights = 0;
  int64_t copied = 0;
  std::vector<std::string> skipped;  // Weights that are copied only because K is no multiple of the block.
};

// Quantizes every linear layer but routers, embeddings and heads, with the arithmetic and the names of the dialect's
// own producer. Stacked experts come out one by one.
QuantizedModel quantize_model(const Checkpoint& checkpoint, const Quantization& how);

}  // namespace blockscale
