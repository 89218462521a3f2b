// Streams one plain matrix through a quantizer, into the tensors that a dialect has for it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/tools/model_writer.h"
#include "checkpoint/tools/scale_search.h"

namespace blockscale {

struct Quantization {
  Format format = Format::kNvfp4;
  Dialect dialect = Dialect::kModelOpt;
  SearchErrors* search = nullptr;  // If given, scales are searched, and each piece adds its errors as it is made.
};

struct PlainMatrix {
  const Tensor* tensor = nullptr;
  Strided values;
};

// Matrices that get one NVFP4 global scale.
struct ScaleGroup {
  std::vector<PlainMatrix> members;
  std::optional<float> amax;  // Found when the first member is made.
};

// `name` is the weight's: "model.layers.0.mlp.up_proj.weight". Adds the matrix to `group`.
Piece quantized_piece(const std::string& name, const PlainMatrix& matrix, const Quantization& how,
                      const std::shared_ptr<ScaleGroup>& group);

// A stack of MXFP4 matrices, as gpt-oss's dialect holds it.
Piece quantized_stack(const Weight& stack, const Quantization& how);

}  // namespace blockscale
