// Comparisons of [rows, cols] results. A failure says where the wrong values lie, and shows the first few.
#pragma once

#include <gtest/gtest.h>

#include <span>

#include "formats/dtype.h"

namespace blockscale::test {

// By value: the zeros are equal, and so are all NaNs.
testing::AssertionResult same_values(std::span<const double> got, std::span<const double> want, int64_t cols);

// `want` rounded once to `dtype`.
testing::AssertionResult same_when_rounded(std::span<const double> got, std::span<const double> want, int64_t cols,
                                           DType dtype);

// Each element is off by no more than the output's rounding and a sum's in FP32.
testing::AssertionResult close_product(std::span<const double> got, std::span<const double> want, int64_t cols,
                                       DType dtype);

// The whole is within the layer's relative L2 tolerance, no row is far outside it, and zero rows are zero.
testing::AssertionResult close_layer(std::span<const double> got, std::span<const double> want, int64_t cols,
                                     DType dtype);

// A product on the FP8 tensor cores, which keep about 14 bits of a sum.
testing::AssertionResult close_fp8_product(std::span<const double> got, std::span<const double> want, int64_t cols,
                                           DType dtype);

}  // namespace blockscale::test
