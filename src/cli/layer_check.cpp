#include "cli/layer_check.h"

#include <algorithm>
#include <cmath>

#include "cli/device_flag.h"
#include "cli/trial.h"

namespace blockscale::cli {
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

LayerCheck check_every_expert(const Layer& layer, std::string_view device_flag) {
  const MoeShape& shape = layer.shape;
  const MoeDesc desc{layer.format, DType::kBf16, shape, layer.swiglu, layer.has_bias};
  const Device device = choose_device(device_flag, desc);
  const MoePlan plan(device, desc);
  const PackedWeights weights = plan.pack(layer.experts);
  const std::unique_ptr<Meter> meter = make_meter(device);

  LayerCheck check{device.name};
  for (int64_t first = 0; first < shape.experts; first += Answer::kLeastTokens * shape.top_k) {
    const int64_t tokens = std::min(Answer::kLeastTokens, ceil_div(shape.experts - first, shape.top_k));
    Trial trial(layer, device, *meter, seeded_states(desc.dtype, tokens, shape.hidden),
                {next_experts(shape, first, tokens)});
    trial.run(plan, weights);
    check.rel_error = std::max(check.rel_error, trial.rel_error());
    check.matches &= trial.matches();
    check.is_finite &= is_all_finite(trial.output());
  }
  return check;
}

}  // namespace blockscale::cli
