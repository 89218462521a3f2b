// What an expert computes between its two products.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string_view>
#include <type_traits>

#include "base/enum_set.h"
#include "base/math.h"
#include "formats/elements.h"

namespace blockscale {

// The values are the C API's.
enum class ActivationFunction : int32_t { kSilu, kGeluTanh, kGelu, kRelu2, kSitu };

struct ActivationInfo {
  ActivationFunction function;
  std::string_view name;
  std::array<std::string_view, 4> config_names;  // What a model's config.json may call it. The rest are empty.
  bool takes_alpha = false;
};

inline constexpr std::array kActivationFunctions{
    ActivationInfo{ActivationFunction::kSilu, "silu", {"silu", "swish"}, true},
    ActivationInfo{
        ActivationFunction::kGeluTanh, "gelu_tanh", {"gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_tanh"}},
    ActivationInfo{ActivationFunction::kGelu, "gelu", {"gelu", "gelu_python"}},
    ActivationInfo{ActivationFunction::kRelu2, "relu2", {"relu2"}},
    ActivationInfo{ActivationFunction::kSitu, "situ", {"situ"}},
};

// Returns null if the value is no function's.
constexpr const ActivationInfo* find_activation(ActivationFunction function) {
  for (const ActivationInfo& info : kActivationFunctions) {
    if (info.function == function) return &info;
  }
  return nullptr;
}

constexpr std::string_view name_of(ActivationFunction function) { return find_activation(function)->name; }

// Calls visit(std::integral_constant<ActivationFunction, function>{}), to turn a run-time function into a
// template argument.
template <class Visit>
constexpr auto with_activation(ActivationFunction function, Visit visit) {
  using enum ActivationFunction;
  switch (function) {
    case kSilu: return visit(std::integral_constant<ActivationFunction, kSilu>{});
    case kGeluTanh: return visit(std::integral_constant<ActivationFunction, kGeluTanh>{});
    case kGelu: return visit(std::integral_constant<ActivationFunction, kGelu>{});
    case kRelu2: return visit(std::integral_constant<ActivationFunction, kRelu2>{});
    case kSitu: return visit(std::integral_constant<ActivationFunction, kSitu>{});
  }
  __builtin_unreachable();
}

inline constexpr EnumSet<ActivationFunction> kEveryFunction{ActivationFunction::kSilu, ActivationFunction::kGeluTanh,
                                                            ActivationFunction::kGelu, ActivationFunction::kRelu2,
                                                            ActivationFunction::kSitu};

// These functions are g * sigmoid(slope * g), where the slope may depend on g.
inline constexpr EnumSet<ActivationFunction> kSigmoidGates{ActivationFunction::kSilu, ActivationFunction::kGeluTanh};

// GELU is g * (1 + tanh(z)) / 2 = g * sigmoid(2z), where z = sqrt(2 / pi) * (g + 0.044715 * g^3).
inline constexpr float kGeluLinearSlope = 1.5957691216F;
inline constexpr float kGeluCubicTerm = 0.044715F;

// Returns that slope, times any constant that the caller has folded into `alpha`.
template <ActivationFunction kFunction>
constexpr float sigmoid_slope(float alpha, [[maybe_unused]] float g) {
  if constexpr (kFunction == ActivationFunction::kGeluTanh) {
    return alpha * kGeluLinearSlope + alpha * (kGeluLinearSlope * kGeluCubicTerm) * (g * g);
  } else {
    return alpha;
  }
}

// blockscale.h gives the arithmetic. The default is SwiGLU.
struct ExpertActivation {
  float alpha = 1;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
  ActivationFunction function = ActivationFunction::kSilu;
  bool gated = true;          // An expert without a gate applies the function to its up product.
  bool clamps_after = false;  // The limit bounds the function's result, not its argument.
  bool weighs_input = false;  // A routing weight multiplies the expert's input, not its output.
  float situ_beta = 0;
  float situ_linear_beta = 0;  // 0 leaves the up product as it is.

  // Nearly every model's is such, so the kernels have a shorter path for it.
  constexpr bool is_sigmoid_gate() const {
    constexpr auto kOwnCopy = kSigmoidGates;  // Device code cannot refer to a constant of class type.
    return gated && !weighs_input && kOwnCopy.contains(function);
  }

  bool operator==(const ExpertActivation&) const = default;
};

// An activation as the kernels take it.
struct KernelActivation : ExpertActivation {
  // It bounds the function's argument. Above zero each function rises, and below zero none is positive, so a clamp
  // after the function is a clamp before it, at the point where it reaches the limit.
  float gate_limit = std::numeric_limits<float>::infinity();
  float inverse_beta = 0;
  float inverse_linear_beta = 0;
};

// The functions in FP32. `Math` has a back end's exp, tanh and divide.
template <ActivationFunction kFunction, class Math>
[[gnu::always_inline]] BLOCKSCALE_HOST_DEVICE inline float apply_function(const KernelActivation& activation, float g) {
  using enum ActivationFunction;
  if constexpr (kFunction == kRelu2) {
    const float positive = float_from_bits(select_bits(g < 0, 0, float_bits(g)));
    return positive * positive;
  } else if constexpr (kFunction == kSitu) {
    return Math::divide(activation.situ_beta * Math::tanh(g * activation.inverse_beta), 1 + Math::exp(-g));
  } else if constexpr (kFunction == kGelu) {
    // The normal distribution's tail, to within 7.5e-8: Abramowitz and Stegun, 26.2.17.
    const float t = Math::divide(1, 1 + 0.2316419F * float_from_bits(magnitude_bits(g)));
    const float series =
        t * (0.31938153F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
    const float tail = 0.39894228F * series * Math::exp(-0.5F * g * g);
    return g * float_from_bits(select_bits(g < 0, float_bits(tail), float_bits(1 - tail)));
  } else {
    return Math::divide(g, 1 + Math::exp(sigmoid_slope<kFunction>(-activation.alpha, g) * g));
  }
}

// An expert's matrices are its gate if it has one, then up, then down.
constexpr int64_t matrices_per_expert(bool gated) { return gated ? 3 : 2; }

}  // namespace blockscale
