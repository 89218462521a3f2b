// What an expert computes between its two products.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string_view>
#include <type_traits>

#include "base/enum_set.h"

namespace blockscale {

// The values are the C API's.
enum class ActivationFunction : int32_t { kSilu, kGeluTanh };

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
  }
  __builtin_unreachable();
}

// These functions are g * sigmoid(slope * g), where the slope may depend on g. A back end that has a sigmoid has all
// of them.
inline constexpr EnumSet<ActivationFunction> kSigmoidGates{ActivationFunction::kSilu, ActivationFunction::kGeluTanh};

// Returns that slope, times any constant that the caller has folded into `alpha`.
template <ActivationFunction kFunction>
constexpr float sigmoid_slope(float alpha, [[maybe_unused]] float g) {
  if constexpr (kFunction == ActivationFunction::kGeluTanh) {
    // GELU is g * (1 + tanh(z)) / 2 = g * sigmoid(2z), where z = sqrt(2 / pi) * (g + 0.044715 * g^3).
    constexpr float kLinear = 1.5957691216F;
    return alpha * kLinear + alpha * (kLinear * 0.044715F) * (g * g);
  } else {
    return alpha;
  }
}

// A gated expert's hidden value is function(g) * (u + up_offset), where g = min(gate, limit) and
// u = clamp(up, -limit, limit). The default is SwiGLU.
struct ExpertActivation {
  float alpha = 1;  // SiLU is g * sigmoid(alpha * g).
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
  ActivationFunction function = ActivationFunction::kSilu;
  bool gated = true;  // An expert without a gate applies the function to its up product.
};

// An expert's matrices are its gate if it has one, then up, then down.
constexpr int64_t matrices_per_expert(bool gated) { return gated ? 3 : 2; }

}  // namespace blockscale
