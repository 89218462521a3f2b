#pragma once

#include <cstdint>

#include "checkpoint/tools/model_writer.h"

namespace blockscale {

struct DequantizedModel {
  NewModel model;  // Its pieces read from the checkpoint.
  int64_t weights = 0;
  int64_t copied = 0;
};

// Each block-scaled weight becomes one tensor of `dtype`, with the name and shape that it has unquantized.
// Experts are stacked if transformers reads them in no other way.
DequantizedModel dequantize_model(const Checkpoint& checkpoint, DType dtype);

}  // namespace blockscale
