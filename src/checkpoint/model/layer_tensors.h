// Which tensor is which part of a layer. Found from the headers alone.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "checkpoint/model/families.h"
#include "checkpoint/model/weight.h"

namespace blockscale {

// Some rows of one matrix of a weight, and the same rows of its bias.
struct Projection {
  Weight weight;
  int64_t index = 0;
  RowRange rows;
  const Tensor* bias = nullptr;

  // One value a row. There must be a bias.
  Strided bias_rows() const;
};

using ExpertTensors = std::array<Projection, 3>;  // Gate, up, down.

struct RouterTensors {
  const Tensor* weight = nullptr;
  const Tensor* bias = nullptr;
  const Tensor* choice_bias = nullptr;
};

struct LayerTensors {
  const Family* family = nullptr;
  MoeShape shape;                      // But for top_k, which no tensor says.
  std::vector<ExpertTensors> experts;  // The shared one is last.
  RouterTensors router;                // Any of them may be missing: only routing needs them.
  std::vector<const Tensor*> ignored;

  const Projection& first() const { return experts[0][0]; }
};

// Every tensor of the layer is given a part, listed as ignored, or refused. Shapes must agree with each other and
// with the config.
LayerTensors find_layer_tensors(const Shards& shards, const Config& config, std::span<const Declaration> declarations,
                                const LayerName& name);

// layer.router, but fails if it lacks one that the family has.
RouterTensors router_tensors(const Shards& shards, const LayerName& name, const LayerTensors& layer);

}  // namespace blockscale
