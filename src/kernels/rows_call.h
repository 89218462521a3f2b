// What the steps around grouped products are asked to do, on problem.m rows of problem.k values. blockscale/rows.h
// documents the fields.
#pragma once

#include <cstdint>

#include "formats/activation.h"

namespace blockscale {

inline constexpr int kRowRun = 8;  // Widths are multiples of this.

struct RowsCall {
  int64_t tokens = 0;
  int64_t top_k = 0;
  const void* input = nullptr;
  int64_t input_stride = 0;
  void* output = nullptr;
  int64_t output_stride = 0;
  const int32_t* indices = nullptr;
  const float* weights = nullptr;
  const void* others = nullptr;
  int64_t others_stride = 0;
  float* dots = nullptr;
  void* stream = nullptr;
};

struct GatherCall : RowsCall {};
struct CombineCall : RowsCall {};

struct ActivationCall {
  KernelActivation activation;
  const void* gate = nullptr;
  int64_t gate_stride = 0;
  const void* up = nullptr;
  int64_t up_stride = 0;
  const int32_t* slots = nullptr;
  void* hidden = nullptr;
  int64_t hidden_stride = 0;
  void* grad_gate = nullptr;
  int64_t grad_gate_stride = 0;
  void* grad_up = nullptr;
  int64_t grad_up_stride = 0;
  void* stream = nullptr;

  constexpr bool is_backward() const { return grad_gate != nullptr || grad_up != nullptr; }
  constexpr bool interleaves() const { return activation.gated && up == nullptr; }
};

}  // namespace blockscale
