#pragma once

#include <cmath>

namespace blockscale {

// The two sums behind a relative L2 error.
struct SquaredError {
  double error = 0;
  double signal = 0;

  SquaredError& operator+=(const SquaredError& other) {
    error += other.error;
    signal += other.signal;
    return *this;
  }
  // Zeros in place of zeros are no error.
  double relative() const { return error == 0 ? 0 : std::sqrt(error / signal); }
};

}  // namespace blockscale
