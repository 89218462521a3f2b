// The driver's encoder of tensor maps, for host code that must also build without CUDA.
#pragma once

#include <array>
#include <cstdint>

namespace blockscale::cuda {

// The arguments of cuTensorMapEncodeTiled, with the driver's numbers for its enums.
struct TiledMap {
  const void* address = nullptr;
  int data_type = 0;
  int swizzle = 0;
  int l2_promotion = 0;
  bool fill_nan = false;
  uint32_t rank = 0;
  std::array<uint64_t, 5> extents{};
  std::array<uint64_t, 5> strides_bytes{};  // The first is unused.
  std::array<uint32_t, 5> box{};
};

// For the current GPU. `map` is a CUtensorMap.
void encode_tiled(const TiledMap& fields, void* map);

}  // namespace blockscale::cuda
