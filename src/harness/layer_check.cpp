#include "harness/layer_check.h"

#include <algorithm>
#include <cmath>

#include "harness/layer_run.h"

namespace blockscale {
namespace {

// The experts from `first` on, one to a slot. Slots past the last expert are empty.
Routing next_experts(const MoeShape& shape, int64_t first, int64_t tokens) {
  Routing routing{shape.top_k};
  for (int64_t expert = first; expert < first + tokens * shape.top_k; ++expert) {
    routing.ids.push_back(expert < shape.experts ? static_cast<int32_t>(expert) : -1);
    routing.weights.push_back(1 / static_cast<float>(shape.top_k));
  }
  return routing;
}

bool is_all_finite(const HiddenStates& states) {
  for (int64_t token = 0; token < states.tokens; ++token) {
    for (int64_t col = 0; col < states.hidden; ++col) {
      if (!std::isfinite(states.at(token, col))) return false;
    }
  }
  return true;
}

}  // namespace

LayerCheck check_every_expert(const Layer& layer, const Device& device) {
  const MoeShape& shape = layer.desc.shape;
  const MoeDesc& desc = layer.desc;
  const MoePlan plan(device, desc);
  const PackedWeights weights = plan.pack(layer.experts);
  const std::unique_ptr<Timer> timer = make_timer(device);

  LayerCheck check{device.name};
  for (int64_t first = 0; first < shape.experts; first += ReferenceOutput::kLeastTokens * shape.top_k) {
    const int64_t tokens = std::min(ReferenceOutput::kLeastTokens, ceil_div(shape.experts - first, shape.top_k));
    LayerRun layer_run(layer, device, *timer, seeded_states(desc.dtype, tokens, shape.hidden),
                       {next_experts(shape, first, tokens)});
    layer_run.run(plan, weights);
    check.rel_error = std::max(check.rel_error, layer_run.rel_error());
    check.matches &= layer_run.matches();
    check.is_finite &= is_all_finite(layer_run.output());
  }
  return check;
}

}  // namespace blockscale
