// TMA's loads, of bytes and of padded FP4, from the PTX manual.
#pragma once

#include <array>
#include <cstdint>

#include "models/numbers.h"

namespace blockscale::models {

// What stands in for a CUtensorMap. Extents and boxes count elements.
struct MapFields {
  const uint8_t* address;
  uint64_t drivers_bits;  // Where the planner clears bit 85.
  std::array<uint64_t, 3> extents;
  std::array<uint64_t, 3> strides_bytes;  // The first is unused.
  std::array<uint32_t, 3> box;
  uint32_t rank;
  uint32_t swizzle_bytes;
  bool padded;

  constexpr uint32_t signalled_row_bytes() const { return padded ? box[0] / 2 : box[0]; }
  constexpr uint32_t swizzled(uint32_t at) const { return at ^ at / 128 % (swizzle_bytes / 16) * 16; }

  // One row of a box, to the shared address `to`. Calls write(address, byte), for padding with garbage.
  template <class Read, class Write>
  BLOCKSCALE_MODEL void load_row(uint32_t to, int64_t col, int64_t row, int64_t batch, Read read, Write write) const {
    const auto within = [&](int64_t coordinate, int axis) { return static_cast<uint64_t>(coordinate) < extents[axis]; };
    for (uint32_t at = 0; at < box[0]; ++at) {
      const int64_t element = col + (padded ? at / 16 * 16 + at % 8 * 2 : at);
      uint8_t byte = 0;
      if (within(element, 0) && within(row, 1) && within(batch, 2)) {
        byte = read(address + batch * strides_bytes[2] + row * strides_bytes[1] + (padded ? element / 2 : element));
      }
      write(swizzled(to + at), padded && at % 16 >= 8 ? 0xFF : byte);
    }
  }
};

static_assert(sizeof(MapFields) <= 128);

}  // namespace blockscale::models
