// What a norm kernel is asked to do, on a matrix of [problem.m, problem.k]. blockscale/norm.h documents the fields.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/matrix.h"
#include "formats/norm.h"

namespace blockscale {

struct NormCall {
  Norm norm;
  const void* input = nullptr;
  int64_t input_stride = 0;
  const void* residual = nullptr;
  int64_t residual_stride = 0;
  void* sum = nullptr;
  int64_t sum_stride = 0;
  const void* gamma = nullptr;
  const void* beta = nullptr;
  OutputMatrix rowwise;  // Either is left out by null codes.
  OutputMatrix columnwise;
  float* rsigma = nullptr;
  float* mean = nullptr;
  void* stream = nullptr;
  void* output = nullptr;  // Only a plain norm has it, and then no other output need be given.
  int64_t output_stride = 0;

  constexpr bool has_rowwise() const { return rowwise.codes != nullptr; }
  constexpr bool has_columnwise() const { return columnwise.codes != nullptr; }
  // Where x is, once any sum has been written.
  constexpr const void* x() const { return residual != nullptr ? sum : input; }
  constexpr int64_t x_stride() const { return residual != nullptr ? sum_stride : input_stride; }
};

// problem.m may be 0, since the sums over no rows must still be written.
struct NormBackwardCall {
  Norm norm;
  const void* input = nullptr;
  int64_t input_stride = 0;
  const void* gamma = nullptr;
  const float* rsigma = nullptr;
  const float* mean = nullptr;
  const void* grad_output = nullptr;
  int64_t grad_output_stride = 0;
  void* grad_input = nullptr;
  int64_t grad_input_stride = 0;
  float* grad_gamma = nullptr;
  float* grad_beta = nullptr;
  std::byte* workspace = nullptr;
  void* stream = nullptr;
};

}  // namespace blockscale
