#include "harness/reference_output.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "reference/layers.h"

namespace blockscale {
namespace {

std::vector<int64_t> sample_tokens(const MoeShape& shape, int64_t tokens) {
  constexpr int64_t kMostProducts = 1'000'000'000;  // About a second of one core.
  const int64_t token_products = 3 * shape.hidden * (shape.top_k * shape.intermediate + shape.shared_intermediate);
  const int64_t count = std::min(tokens, std::max(ReferenceOutput::kLeastTokens, kMostProducts / token_products));
  std::vector<int64_t> sample(count);
  for (int64_t i = 1; i < count; ++i) sample[i] = i * (tokens - 1) / (count - 1);
  return sample;
}

}  // namespace

ReferenceOutput::ReferenceOutput(const Layer& layer, const HiddenStates& input, const Routing& routing,
                                 InputQuant input_quant)
    : layer_(layer), shape_(layer.desc.shape), dtype_(input.dtype), input_quant_(input_quant) {
  shape_.top_k = routing.top_k;
  tokens_ = sample_tokens(shape_, input.tokens);
  for (const int64_t token : tokens_) {
    for (int64_t col = 0; col < input.hidden; ++col) states_.push_back(input.at(token, col));
    for (int64_t slot = token * shape_.top_k; slot < (token + 1) * shape_.top_k; ++slot) {
      ids_.push_back(routing.ids[slot]);
      weights_.push_back(routing.weights[slot]);
    }
    if (!routing.shared_weights.empty()) shared_weights_.push_back(routing.shared_weights[token]);
  }
}

void ReferenceOutput::compute_for(const PackedWeights& weights) {
  const std::pair roundings{weights.rounding(), weights.shared_rounding()};
  if (std::exchange(roundings_, roundings) == roundings) return;
  values_ = reference::moe(shape_, layer_.desc.activation, layer_.experts, states_, ids_, weights_,
                           {input_quant_, weights.rounding()}, dtype_,
                           {shared_weights_, layer_.desc.shared_limit, weights.shared_rounding()});

  finite_.clear();
  reference::Values best_possible;
  for (double& value : values_) {
    const float rounded = round_to(dtype_, static_cast<float>(value));
    finite_.push_back(std::isfinite(rounded));
    if (!finite_.back()) value = 0;
    best_possible.push_back(finite_.back() ? rounded : 0);
  }
  // With 8-bit activations, the last bit of a sum can move an integer of the next product's input by one.
  const bool all_f32 = dtype_ == DType::kF32 && input_quant_ == InputQuant::kAsGiven;
  // The FP8 tensor cores keep about 13 bits of a sum, which moves many more of those inputs.
  const double usual = input_quant_ == InputQuant::kFp8 ? 2e-2 : 1e-2;
  // Rounding alone decides only for an answer so small that it underflows its type.
  tolerance_ = std::max(all_f32 ? 1e-5 : usual, 2 * reference::relative_error(best_possible, values_));
}

double ReferenceOutput::error_of(const HiddenStates& output) const {
  reference::Values got;
  for (const int64_t token : tokens_) {
    for (int64_t col = 0; col < output.hidden; ++col) {
      const float value = output.at(token, col);
      if (std::isfinite(value) != finite_[got.size()]) return std::numeric_limits<double>::infinity();
      got.push_back(std::isfinite(value) ? value : 0);
    }
  }
  return reference::relative_error(got, values_);
}

}  // namespace blockscale
