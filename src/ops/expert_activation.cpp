#include "ops/expert_activation.h"

#include <cmath>
#include <limits>

#include "base/error.h"

namespace blockscale {
namespace {

void check_situ(const ExpertActivation& activation) {
  if (activation.function != ActivationFunction::kSitu) {
    if (activation.situ_beta == 0 && activation.situ_linear_beta == 0) return;
    fail(Status::kInvalidArgument, "situ_beta or situ_linear_beta is set, but the function is {}",
         name_of(activation.function));
  }
  if (!std::isnormal(activation.situ_beta) || activation.situ_beta < 0) {
    fail(Status::kInvalidArgument, "situ_beta is {}, but must be positive and finite", activation.situ_beta);
  }
  if (const float beta = activation.situ_linear_beta; beta != 0 && (!std::isnormal(beta) || beta < 0)) {
    fail(Status::kInvalidArgument, "situ_linear_beta is {}, but must be positive and finite, or 0 for none", beta);
  }
}

void check_ungated(const ExpertActivation& activation) {
  if (activation.function != ActivationFunction::kRelu2) {
    fail(Status::kUnsupported, "experts without a gate take only relu2, not {}", name_of(activation.function));
  }
  if (activation.up_offset != 0) {
    fail(Status::kInvalidArgument, "swiglu_up_offset is {}, but the experts have no gate", activation.up_offset);
  }
  if (activation.weighs_input) fail(Status::kUnsupported, "weights_on_input takes only experts that have a gate");
}

struct HostMath {
  static float exp(float x) { return std::exp(x); }
  static float tanh(float x) { return std::tanh(x); }
  static float divide(float a, float b) { return a / b; }
};

// The largest float at which the function is within the limit. Positive floats are in the order of their bits.
float where_limit_is_reached(const KernelActivation& activation) {
  const auto is_within = [&](uint32_t bits) {
    return with_activation(activation.function, [&](auto function) {
      return apply_function<function(), HostMath>(activation, float_from_bits(bits)) <= activation.limit;
    });
  };
  uint32_t within = 0;
  uint32_t beyond = float_bits(std::numeric_limits<float>::infinity());
  while (beyond - within > 1) {
    const uint32_t middle = within + (beyond - within) / 2;
    (is_within(middle) ? within : beyond) = middle;
  }
  return float_from_bits(within);
}

}  // namespace

void check_activation(const ExpertActivation& activation, bool has_bias) {
  const ActivationInfo* const info = find_activation(activation.function);
  if (info == nullptr) {
    fail(Status::kInvalidArgument, "activation_function is {}, which is no activation function",
         static_cast<int>(activation.function));
  }
  if (!info->takes_alpha && activation.alpha != 1)
    fail(Status::kInvalidArgument, "swiglu_alpha is {}, but {} has no alpha", activation.alpha, info->name);
  if (!std::isfinite(activation.alpha))
    fail(Status::kInvalidArgument, "swiglu_alpha is {}, but must be finite", activation.alpha);
  if (std::isnan(activation.limit) || activation.limit <= 0) {
    fail(Status::kInvalidArgument, "swiglu_limit is {}, but must be positive", activation.limit);
  }
  if (!std::isfinite(activation.up_offset)) {
    fail(Status::kInvalidArgument, "swiglu_up_offset is {}, but must be finite", activation.up_offset);
  }
  if (activation.clamps_after && activation.alpha < 0) {
    fail(Status::kUnsupported, "swiglu_alpha is {}, but clamp_after needs a positive one", activation.alpha);
  }
  if (activation.weighs_input && has_bias) fail(Status::kUnsupported, "weights_on_input takes no experts with biases");
  check_situ(activation);
  if (!activation.gated) check_ungated(activation);
}

KernelActivation for_kernels(const ExpertActivation& activation) {
  KernelActivation result{activation, activation.limit};
  if (activation.situ_beta != 0) result.inverse_beta = 1 / activation.situ_beta;
  if (activation.situ_linear_beta != 0) result.inverse_linear_beta = 1 / activation.situ_linear_beta;
  if (activation.clamps_after && std::isfinite(activation.limit)) result.gate_limit = where_limit_is_reached(result);
  return result;
}

}  // namespace blockscale
