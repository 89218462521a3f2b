#pragma once

#include <type_traits>

namespace blockscale::cuda {

// Calls body(std::integral_constant<int, value>), found by bisection.
template <int kLowest, int kHighest, class Body>
__device__ __forceinline__ void with_constant(int value, Body body) {
  constexpr int kMiddle = (kLowest + kHighest) / 2;
  if constexpr (kLowest == kHighest) {
    body(std::integral_constant<int, kLowest>{});
  } else if (value <= kMiddle) {
    with_constant<kLowest, kMiddle>(value, body);
  } else {
    with_constant<kMiddle + 1, kHighest>(value, body);
  }
}

}  // namespace blockscale::cuda
