#pragma once

#include <array>
#include <cstdint>

namespace blockscale::tma {

// A CUtensorMap.
struct alignas(128) TensorMap {
  std::array<uint64_t, 16> words{};
};

}  // namespace blockscale::tma
