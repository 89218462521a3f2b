// Arithmetic on sizes that come from a caller or a file.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "base/error.h"

namespace blockscale {

inline int64_t checked_product(std::initializer_list<int64_t> factors, std::string_view what,
                               Status status = Status::kInvalidArgument) {
  int64_t product = 1;
  for (const int64_t factor : factors) {
    if (__builtin_mul_overflow(product, factor, &product)) {
      fail(status, "the size of {} does not fit in 64 bits", what);
    }
  }
  return product;
}

inline void check_range(int64_t value, int64_t lowest, int64_t highest, std::string_view what,
                        Status status = Status::kInvalidArgument) {
  if (value < lowest) fail(status, "{} is {}, but must be at least {}", what, value, lowest);
  if (value > highest) fail(status, "{} is {}, past the limit of {}", what, value, highest);
}

}  // namespace blockscale
