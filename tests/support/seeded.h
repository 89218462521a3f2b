// Weights, activations and routing made from a seed, the same on every machine.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "base/random.h"
#include "formats/dtype.h"
#include "reference/layers.h"

namespace blockscale::test {

using reference::Values;

double rounded(double value, DType dtype);

enum class Numbers : uint8_t {
  // As in a trained model: rows of about unit norm, with awkward global scales in both senses.
  kTrained,
  // Halves up to 6, under a power of two for each block and matrix. With small integers for input, FP32 sums them
  // exactly in any order.
  kExact,
  // Two entries of 1 or 2 in each row. With inputs of -1, 0 and 1, even 8 bits hold every step of an expert exactly.
  kSparse,
};

// Rows of activations that suit such weights, and that `dtype` holds exactly.
Values seeded_input(Random& random, Numbers numbers, DType dtype, int64_t count);

// Owns the bytes behind the matrices that it makes.
class WeightStore {
 public:
  // All codes zero, all scales 1.
  Linear blank(Format format, int64_t rows, int64_t cols);
  Linear seeded(Random& random, Numbers numbers, Format format, int64_t rows, int64_t cols, bool has_bias);
  Expert seeded_expert(Random& random, Numbers numbers, Format format, int64_t hidden, int64_t width, bool has_bias);

  // The same values at odd addresses, with gaps between the rows or with tiled scales, and NaN in what is unused.
  Linear scattered(const Linear& linear, ScaleLayout layout);

 private:
  uint8_t* allocate(int64_t bytes, uint8_t fill);

  std::deque<std::vector<uint8_t>> arrays_;
};

// For matrices from a WeightStore.
void set_code(const ScaledMatrix& matrix, int64_t row, int64_t col, uint32_t code);
// A float scale gets the byte's value in E8M0.
void set_scale(const ScaledMatrix& matrix, int64_t row, int64_t block, uint32_t byte);
void set_float_scale(const ScaledMatrix& matrix, int64_t row, int64_t block, float scale);

uint8_t power_of_two_scale(Format format, int exponent);

// Gives the row's first two blocks scales that no layout folds together, and one nonzero weight each.
void make_odd(const ScaledMatrix& matrix, int64_t row);

// A row for each element code, which it holds once, among zeros, under the scale `byte`. With `anchored`, two more rows
// hold a 1 under a scale of 1, so that a layout cannot simply take `byte` as its unit. A NaN code makes its row odd,
// so a layout without odd rows needs it left out.
Linear every_code(WeightStore& store, Format format, uint32_t byte, bool anchored, bool with_nans = true);

struct Routing {
  std::vector<int64_t> ids;
  Values weights;
};

// Distinct ids for each token while there are enough, the low ones far more popular.
Routing seeded_routing(Random& random, Numbers numbers, int64_t tokens, const MoeShape& shape);

// The first `count` values of `pattern` repeated without end.
template <class T>
std::vector<T> repeated(const std::vector<T>& pattern, int64_t count) {
  std::vector<T> values;
  values.reserve(count);
  while (std::ssize(values) < count) {
    values.insert(values.end(), pattern.begin(),
                  pattern.begin() + std::min(std::ssize(pattern), count - std::ssize(values)));
  }
  return values;
}

}  // namespace blockscale::test
