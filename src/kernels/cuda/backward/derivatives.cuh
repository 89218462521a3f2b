// The activation functions of moe/activation.cuh, with their derivatives.
#pragma once

#include <numbers>

#include "kernels/cuda/moe/activation.cuh"

namespace blockscale::cuda {

struct Tangent {
  float value;
  float slope;
};

// Past its clamp a function is flat. The comparisons are such that a NaN stays one.
template <ActivationFunction kFunction>
__device__ __forceinline__ Tangent tangent_of_function(const KernelActivation& activation, float unclamped) {
  using enum ActivationFunction;
  const float g = at_most(unclamped, activation.gate_limit);
  const auto sigmoid = [](float z) { return FastMath::divide(1, 1 + FastMath::exp(-z)); };
  Tangent tangent{};
  if constexpr (kFunction == kRelu2) {
    const float positive = at_least(g, 0);
    tangent = {positive * positive, 2 * positive};
  } else if constexpr (kFunction == kSitu) {
    const float s = sigmoid(g);
    const float t = FastMath::tanh(g * activation.inverse_beta);
    tangent = {activation.situ_beta * t * s, s * (1 - t * t + activation.situ_beta * t * (1 - s))};
  } else if constexpr (kFunction == kGelu) {
    constexpr float kDensityAtZero = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
    const float below = 0.5F + 0.5F * erff(g / std::numbers::sqrt2_v<float>);
    tangent = {g * below, below + g * kDensityAtZero * FastMath::exp(-0.5F * g * g)};
  } else {
    // The sigmoid's argument is a * g + b * g^3, whose derivative is the same slope at sqrt(3) * g.
    const float s = sigmoid(sigmoid_slope<kFunction>(activation.alpha, g) * g);
    const float steepness = sigmoid_slope<kFunction>(activation.alpha, std::numbers::sqrt3_v<float> * g);
    tangent = {g * s, s + g * s * (1 - s) * steepness};
  }
  return {tangent.value, unclamped > activation.gate_limit ? 0 : tangent.slope};
}

// What the function's value is multiplied by.
template <ActivationFunction kFunction>
__device__ __forceinline__ Tangent tangent_of_up(const KernelActivation& activation, float unclamped) {
  Tangent tangent{at_least(at_most(unclamped, activation.limit), -activation.limit), 1};
  if (kFunction == ActivationFunction::kSitu && activation.situ_linear_beta != 0) {
    const float t = FastMath::tanh(tangent.value * activation.inverse_linear_beta);
    tangent = {activation.situ_linear_beta * t, 1 - t * t};
  }
  return {tangent.value + activation.up_offset, fabsf(unclamped) > activation.limit ? 0 : tangent.slope};
}

}  // namespace blockscale::cuda
