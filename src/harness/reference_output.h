// What a layer's output should be, by the float64 reference.
#pragma once

#include <cstdint>
#include <vector>

#include "formats/input_quant.h"
#include "harness/batch.h"

namespace blockscale {

// For every token of a small job; else for a sample, spread from the first token to the last.
class ReferenceOutput {
 public:
  // A batch of up to this many is always checked whole.
  static constexpr int64_t kLeastTokens = 8;

  ReferenceOutput(const Layer& layer, const HiddenStates& input, const Routing& routing, InputQuant input_quant);

  const std::vector<int64_t>& tokens() const { return tokens_; }
  double tolerance() const { return tolerance_; }

  // The relative L2 error over those tokens. Where the answer is not a finite number of the output's type, as for a
  // token that holds a NaN, the output must not be one either.
  double error_of(const HiddenStates& output) const;

 private:
  std::vector<int64_t> tokens_;
  std::vector<bool> finite_;
  std::vector<double> values_;  // Zero where not finite.
  double tolerance_;
};

}  // namespace blockscale
