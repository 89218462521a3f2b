// Which tensor is which part of a layer. Found from the headers alone.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "checkpoint/model/expert_tensors.h"

namespace blockscale {

struct RouterTensors {
  const Tensor* weight = nullptr;
  const Tensor* bias = nullptr;
  const Tensor* choice_bias = nullptr;
  const Tensor* token_experts = nullptr;  // DeepSeek-V4's first layers look each token's experts up by its id.
  const Tensor* scaling = nullptr;        // Inkling learns one more factor.
};

struct LayerTensors {
  const Family* family = nullptr;
  MoeShape shape;                      // But for top_k, which no tensor says.
  std::vector<ExpertTensors> experts;  // The shared one is last.
  int64_t always_chosen = 0;  // This many of the last experts in `shape` are shared ones that the router weighs.
  RouterTensors router;       // Any of them may be missing: only routing needs them.
  const Tensor* shared_gate = nullptr;
  std::vector<const Tensor*> ignored;
  // Why only the routed experts can be run, without the router and what else surrounds them. Empty if all can.
  std::string why_experts_alone;

  const Projection& first() const { return experts[0][0]; }
};

// Every tensor of the layer is given a part, listed as ignored, or refused. Shapes must agree with each other and
// with the config.
LayerTensors find_layer_tensors(const Shards& shards, const Config& config, std::span<const Declaration> declarations,
                                const LayerName& name);

// layer.router, but fails if it lacks one that the family has.
RouterTensors router_tensors(const Shards& shards, const Config& config, const LayerName& name,
                             const LayerTensors& layer);

}  // namespace blockscale
