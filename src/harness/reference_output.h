// What a layer's output should be, by the float64 reference.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "formats/input_quant.h"
#include "harness/batch.h"
#include "ops/plan.h"

namespace blockscale {

// For every token of a small job; else for a sample, spread from the first token to the last.
class ReferenceOutput {
 public:
  // A batch of up to this many is always checked whole.
  static constexpr int64_t kLeastTokens = 8;

  ReferenceOutput(const Layer& layer, const HiddenStates& input, const Routing& routing, InputQuant input_quant);

  // Works the output out, unless it already is for weights that are rounded so. The rest is valid only afterwards.
  void compute_for(const PackedWeights& weights);

  const std::vector<int64_t>& tokens() const { return tokens_; }
  double tolerance() const { return tolerance_; }

  // The relative L2 error over those tokens. Where the answer is not a finite number of the output's type, as for a
  // token that holds a NaN, the output must not be one either.
  double error_of(const HiddenStates& output) const;

 private:
  const Layer& layer_;
  MoeShape shape_;
  DType dtype_;
  InputQuant input_quant_;
  std::vector<int64_t> tokens_;
  std::vector<double> states_;  // These four are those tokens'.
  std::vector<int64_t> ids_;
  std::vector<double> weights_;
  std::vector<double> shared_weights_;
  std::optional<std::pair<WeightRounding, WeightRounding>> roundings_;  // Of the routed experts, and of the shared one.
  std::vector<bool> finite_;
  std::vector<double> values_;  // Zero where not finite.
  double tolerance_ = 0;
};

}  // namespace blockscale
