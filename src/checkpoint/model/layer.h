// One feed-forward layer of a model, ready to pack.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "formats/layer.h"
#include "formats/matrix.h"

namespace blockscale {

struct LayerRouter {
  Router choice;
  std::vector<float> weight;       // [experts, hidden]
  std::vector<float> bias;         // [experts] or empty. It is added to the logits.
  std::vector<float> choice_bias;  // [experts] or empty. It chooses, but does not weigh.
  float logit_cap = 0;             // If it is not 0, a logit becomes this times tanh(logit / this).
  // [vocabulary, top_k] or empty. A token's id chooses its experts here, and the logits only weigh them.
  std::vector<int32_t> token_experts;
};

// A dense gated MLP is the case of one expert, top-k 1 and no router.
struct Layer {
  int64_t number = 0;
  MoeDesc desc;  // If it has biases, every matrix of `experts` has one.

  std::optional<LayerRouter> router;  // Empty if the layer is dense, or if the caller routes.
  std::vector<float> shared_gate;     // [hidden] or empty. The sigmoid of its product weighs the shared expert.
  std::string why_experts_alone;      // As in LayerTensors.

  // The routed experts, then the shared one if the shape has one. They view the checkpoint's files or `storage`, so
  // keep the Checkpoint, and move a Layer rather than copy it.
  std::vector<Expert> experts;
  std::vector<std::vector<uint8_t>> storage;  // For weights that the file holds in another order.

  // The layer's tensors that have no part in the result, such as the scales for quantizing activations.
  std::vector<std::string> ignored;
  // The family's own defaults for what the config leaves out: "hidden_act silu".
  std::vector<std::string> defaults;
};

}  // namespace blockscale
