// What a matmul kernel is asked to do. ops/ has checked it, and strides are explicit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "formats/matrix.h"
#include "kernels/calls.h"

namespace blockscale {

// Groups that cut a sum are whole blocks.
inline constexpr int kSummedGroupStep = block_size(Format::kMxfp8E4m3);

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
  // If one of these is not 0, that operand's codes are unquantized values of that type, and it has no scales.
  DType a_values{};
  DType b_values{};
  int64_t groups = 0;  // blockscale/matmul.h says what these two do.
  const int32_t* group_sizes = nullptr;

  constexpr Split split() const {
    if (groups == 0) return Split::kNone;
    return a.columnwise ? Split::kSums : Split::kRows;
  }
  // The rows of one of the matrices that `b` stacks.
  constexpr int64_t b_rows() const { return split() == Split::kRows ? b.rows / groups : b.rows; }
  constexpr int64_t m() const { return a.lines(); }
  constexpr int64_t n() const { return b.columnwise ? b.cols : b_rows(); }
  constexpr int64_t k() const { return a.length(); }
  constexpr int64_t output_rows() const { return split() == Split::kSums ? groups * m() : m(); }
  // What the sums of elements times block scales are multiplied by.
  constexpr double factor() const {
    return alpha * a.global_scale.read().multiplier() * b.global_scale.read().multiplier();
  }
};

// What selection sees of one product.
constexpr Problem problem_of(const MatmulOperands& product, DType dtype) {
  return {.op = Op::kMatmul,
          .format = product.b.format,
          .dtype = dtype,
          .m = product.m(),
          .n = product.n(),
          .k = product.k(),
          .groups = product.groups != 0 ? product.groups : 1,
          .a_formats = {product.a.format},
          .split = product.split()};
}

// Every m and n is at least 1, but k may be 0. The workspace holds what each product alone would ask for, end to end.
struct MatmulCall {
  std::span<const MatmulOperands> products;
  std::byte* workspace = nullptr;
  void* stream = nullptr;
};

}  // namespace blockscale
