#include "reference/training.h"

#include <cmath>
#include <numeric>

#include "base/parallel.h"

namespace blockscale::reference {

Values dequantize_lines(const InputMatrix& matrix) {
  const double global = matrix.global_scale.read().multiplier();
  Values values;
  values.reserve(matrix.lines() * matrix.length());
  for (int64_t line = 0; line < matrix.lines(); ++line) {
    for (int64_t at = 0; at < matrix.length(); ++at) {
      const double scale = decode_scale(matrix.scale(line, at / block_size(matrix.format)), matrix.format);
      values.push_back(decode(matrix.code(line, at), element_of(matrix.format)) * scale * global);
    }
  }
  return values;
}

Values matmul(const InputMatrix& a, const InputMatrix& b) {
  const Values left = dequantize_lines(a);
  const Values right = dequantize_lines(b);
  const int64_t k = a.length();
  Values output(a.lines() * b.lines());
  parallel_for(a.lines(), [&](int64_t row, int) {
    const double* first = left.data() + row * k;
    for (int64_t col = 0; col < b.lines(); ++col) {
      output[row * b.lines() + col] = std::transform_reduce(first, first + k, right.data() + col * k, 0.0);
    }
  });
  return output;
}

Normalized normalize(const Norm& norm, std::span<const double> x, std::span<const double> gamma,
                     std::span<const double> beta) {
  const size_t cols = gamma.size();
  const auto count = static_cast<double>(cols);
  Normalized result;
  for (size_t first = 0; first < x.size(); first += cols) {
    const std::span<const double> row = x.subspan(first, cols);
    const double mean = norm.kind == NormKind::kLayer ? std::accumulate(row.begin(), row.end(), 0.0) / count : 0;
    double squares = 0;
    for (const double value : row) squares += (value - mean) * (value - mean);
    const double rsigma = 1 / std::sqrt(squares / count + norm.epsilon);
    for (size_t col = 0; col < cols; ++col) {
      const double weight = gamma[col] + (norm.zero_centered_gamma ? 1 : 0);
      result.y.push_back((row[col] - mean) * rsigma * weight + (beta.empty() ? 0 : beta[col]));
    }
    result.rsigma.push_back(rsigma);
    result.mean.push_back(mean);
  }
  return result;
}

NormGradients norm_gradients(const Norm& norm, std::span<const double> x, std::span<const double> gamma,
                             std::span<const double> grad_output) {
  const size_t cols = gamma.size();
  const auto count = static_cast<double>(cols);
  const Normalized unit = normalize({.kind = norm.kind, .epsilon = norm.epsilon}, x, Values(cols, 1));
  NormGradients gradients{Values(x.size()), Values(cols), Values(cols)};
  for (size_t first = 0; first < x.size(); first += cols) {
    const auto weighted = [&](size_t col) {
      return grad_output[first + col] * (gamma[col] + (norm.zero_centered_gamma ? 1 : 0));
    };
    double along_unit = 0;
    double along_ones = 0;
    for (size_t col = 0; col < cols; ++col) {
      along_unit += weighted(col) * unit.y[first + col] / count;
      along_ones += norm.kind == NormKind::kLayer ? weighted(col) / count : 0;
      gradients.gamma[col] += grad_output[first + col] * unit.y[first + col];
      gradients.beta[col] += grad_output[first + col];
    }
    for (size_t col = 0; col < cols; ++col) {
      gradients.input[first + col] =
          unit.rsigma[first / cols] * (weighted(col) - along_ones - along_unit * unit.y[first + col]);
    }
  }
  return gradients;
}

}  // namespace blockscale::reference
