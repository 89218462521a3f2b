// The activation functions, on the special function unit.
#pragma once

#include "formats/activation.h"

namespace blockscale::cuda {

// The clamps keep a NaN, which fminf and fmaxf would turn into the limit.
__device__ __forceinline__ float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

__device__ __forceinline__ float at_least(float value, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

__device__ __forceinline__ float within(float value, float limit) {
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
#else
  return at_least(at_most(value, limit), -limit);
#endif
}

inline constexpr float kLog2E = 1.44269504F;

// Each is one instruction of the special function unit. The worst, tanh, is good to 11 bits, as FP16 is.
struct FastMath {
  __device__ static float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  __device__ static float exp(float x) { return exp2(kLog2E * x); }
  __device__ static float tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
  __device__ static float divide(float a, float b) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
    return a * b;
  }
};

// The sigmoid gates differ only in their slope, which costs two instructions. A copy of the unrolled walk for each is
// no faster, since Hopper's kernels already fill the instruction cache.
__device__ __forceinline__ float gate_by_sigmoid(const KernelActivation& activation, float gate) {
  const bool gelu = activation.function == ActivationFunction::kGeluTanh;
  const float linear = -kLog2E * activation.alpha * (gelu ? kGeluLinearSlope : 1);
  const float square = gelu ? linear * kGeluCubicTerm : 0;
  return FastMath::divide(gate, 1 + FastMath::exp2(gate * (square * gate * gate + linear)));
}

__device__ __forceinline__ float apply_sigmoid_gate(const KernelActivation& activation, float gate, float up) {
  return gate_by_sigmoid(activation, at_most(gate, activation.gate_limit)) *
         (within(up, activation.limit) + activation.up_offset);
}

__device__ __forceinline__ float apply_any_gate(const KernelActivation& activation, float gate, float up) {
  using enum ActivationFunction;
  gate = at_most(gate, activation.gate_limit);
  up = within(up, activation.limit);
  if (activation.function == kSitu) {
    gate = apply_function<kSitu, FastMath>(activation, gate);
    if (activation.situ_linear_beta != 0)
      up = activation.situ_linear_beta * FastMath::tanh(up * activation.inverse_linear_beta);
  } else if (activation.function == kGelu) {
    gate = apply_function<kGelu, FastMath>(activation, gate);
  } else if (activation.function == kRelu2) {
    gate = apply_function<kRelu2, FastMath>(activation, gate);
  } else {
    gate = gate_by_sigmoid(activation, gate);
  }
  return gate * (up + activation.up_offset);
}

// Experts without a gate have only ReLU².
__device__ __forceinline__ float apply_ungated(const KernelActivation& activation, float up) {
  const float positive = at_least(at_most(up, activation.gate_limit), 0);
  return positive * positive;
}

}  // namespace blockscale::cuda
