// What the workloads' checks share.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "checkpoint/tools/squared_error.h"
#include "formats/dtype.h"
#include "formats/matrix.h"
#include "formats/recipe.h"
#include "reference/layers.h"

namespace blockscale {

// Of the relative L2 error of an output of that type.
constexpr double tolerance_of(DType dtype) { return dtype == DType::kF32 ? 1e-5 : 1e-2; }

// Elements [first, first + count) of an array.
reference::Values read_values(const void* data, DType dtype, int64_t first, int64_t count);

// The values of rows [first, first + count).
reference::Values read_rows(const ScaledMatrix& matrix, int64_t first, int64_t count);

// Calls visit(first, count) on pieces of [0, rows), each small enough to hold in float64.
void for_each_slab(int64_t rows, int64_t cols, const std::function<void(int64_t first, int64_t count)>& visit);

SquaredError squared_error(std::span<const double> got, std::span<const double> want);

// Between `got` and what the recipe's plain steps make of value(row, col). Right codes and scales give exactly 0.
SquaredError quantizing_error(const InputMatrix& got, Recipe recipe,
                              const std::function<float(int64_t row, int64_t col)>& value);

// The codes and scales of a matrix, without padding.
int64_t stored_bytes(Format format, int64_t rows, int64_t cols);

}  // namespace blockscale
