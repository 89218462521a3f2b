// A problem's sizes, as the host hands them to kernels.
#pragma once

#include <cstdint>

namespace blockscale::cuda {

inline constexpr int64_t kValueBytes = 2;

// Within the limits, every count fits: see base/limits.h.
constexpr int32_t narrow(int64_t count) { return static_cast<int32_t>(count); }

}  // namespace blockscale::cuda
