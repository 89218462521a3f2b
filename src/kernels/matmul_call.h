// What a matmul kernel is asked to do. ops/ has checked it, and strides are explicit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "formats/matrix.h"

namespace blockscale {

// output = alpha * A * B^T + beta * c + bias. The lines of `a` and `b` are the rows of A and B.
struct MatmulOperands {
  InputMatrix a;
  InputMatrix b;
  float alpha = 1;
  float beta = 0;
  const void* c = nullptr;  // Not read if beta is 0.
  int64_t c_stride = 0;
  const float* bias = nullptr;
  void* output = nullptr;
  int64_t output_stride = 0;

  constexpr int64_t m() const { return a.lines(); }
  constexpr int64_t n() const { return b.lines(); }
  constexpr int64_t k() const { return a.length(); }
  // What the sums of elements times block scales are multiplied by.
  constexpr double factor() const {
    return alpha * a.global_scale.read().multiplier() * b.global_scale.read().multiplier();
  }
};

// Every m and n is at least 1, but k may be 0. The workspace holds what each product alone would ask for, end to end.
struct MatmulCall {
  std::span<const MatmulOperands> products;
  std::byte* workspace = nullptr;
  void* stream = nullptr;
};

}  // namespace blockscale
