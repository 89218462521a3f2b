// Integer helpers for host and device code.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define BLOCKSCALE_HOST_DEVICE __host__ __device__
#else
#define BLOCKSCALE_HOST_DEVICE
#endif

namespace blockscale {

template <class A, class B>
BLOCKSCALE_HOST_DEVICE constexpr auto ceil_div(A value, B step) {
  return (value + step - 1) / step;
}

template <class A, class B>
BLOCKSCALE_HOST_DEVICE constexpr auto round_up(A value, B step) {
  return ceil_div(value, step) * step;
}

}  // namespace blockscale
