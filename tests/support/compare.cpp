#include "support/compare.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "support/seeded.h"

namespace blockscale::test {
namespace {

using Span = std::span<const double>;

bool is_same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

double root_mean_square(Span values) {
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  return values.empty() ? 0 : std::sqrt(squares / static_cast<double>(values.size()));
}

// As in "0-7 64-71 ...".
std::string as_ranges(const std::set<int64_t>& indices) {
  std::string text;
  int ranges = 0;
  for (const int64_t index : indices) {
    const bool starts = !indices.contains(index - 1);
    if (starts && ++ranges > 16) return text + " ...";
    if (starts || !indices.contains(index + 1)) text += (starts ? " " : "-") + std::to_string(index);
  }
  return text;
}

template <class IsRight>
testing::AssertionResult compare(Span got, Span want, int64_t cols, IsRight is_right) {
  if (got.size() != want.size()) return testing::AssertionFailure() << got.size() << " values for " << want.size();
  int64_t wrong = 0;
  int64_t nans = 0;
  std::set<int64_t> wrong_rows;
  std::set<int64_t> wrong_cols;
  testing::Message examples;
  for (int64_t at = 0; at < std::ssize(got); ++at) {
    if (is_right(at)) continue;
    wrong_rows.insert(at / cols);
    wrong_cols.insert(at % cols);
    nans += std::isnan(got[at]) ? 1 : 0;
    if (++wrong <= 6) {
      examples << "\n  [" << at / cols << ", " << at % cols << "] is " << got[at] << ", not " << want[at];
    }
  }
  if (wrong == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << wrong << " of " << std::ssize(got) / cols << " x " << cols << " are wrong, "
                                     << nans << " of them NaN (which is also what unwritten output holds)"
                                     << "\n  rows:" << as_ranges(wrong_rows) << "\n  columns:" << as_ranges(wrong_cols)
                                     << examples;
}

testing::AssertionResult product_within(Span got, Span want, int64_t cols, DType dtype, double summing_error) {
  const double rounding = std::ldexp(1.0, dtype == DType::kBf16 ? -8 : dtype == DType::kF16 ? -11 : -24);
  const double summing = summing_error * root_mean_square(want);
  return compare(got, want, cols,
                 [&](int64_t at) { return std::abs(got[at] - want[at]) <= rounding * std::abs(want[at]) + summing; });
}

}  // namespace

testing::AssertionResult same_values(Span got, Span want, int64_t cols) {
  return compare(got, want, cols, [&](int64_t at) { return is_same(got[at], want[at]); });
}

testing::AssertionResult same_when_rounded(Span got, Span want, int64_t cols, DType dtype) {
  return compare(got, want, cols, [&](int64_t at) { return is_same(got[at], rounded(want[at], dtype)); });
}

// Tensor cores truncate as they add, so their error grows with K where a CPU's grows with its root.
testing::AssertionResult close_product(Span got, Span want, int64_t cols, DType dtype) {
  return product_within(got, want, cols, dtype, dtype == DType::kF32 ? 1e-5 : 1e-4);
}

// Some 128 additions, each of which may lose 2^-14.
testing::AssertionResult close_fp8_product(Span got, Span want, int64_t cols, DType dtype) {
  return product_within(got, want, cols, dtype, 0x1p-7);
}

testing::AssertionResult close_layer(Span got, Span want, int64_t cols, DType dtype) {
  const double tolerance = dtype == DType::kBf16 ? 5e-3 : dtype == DType::kF16 ? 1e-3 : 1e-5;
  const double typical = root_mean_square(want);
  Values bounds;
  for (size_t at = 0; at < want.size(); at += cols) {
    const double magnitude = root_mean_square(want.subspan(at, cols));
    bounds.push_back(magnitude == 0 ? 0 : 6 * tolerance * std::max(magnitude, typical));
  }
  testing::AssertionResult result = compare(got, want, cols, [&](int64_t at) {
    const double bound = bounds[at / cols];
    return std::abs(got[at] - want[at]) <= bound + 2 * tolerance * std::abs(want[at]);
  });
  if (got.size() != want.size()) return result;
  const double error = reference::relative_error(got, want);
  if (result && error > tolerance) result = testing::AssertionFailure();
  return result << "\n  the relative error is " << error << ", and " << tolerance << " is allowed";
}

}  // namespace blockscale::test
