// Where a weight's scales lie in their tensor: one for each block, in 128 x 4 tiles, or one for a whole tile of values.
#pragma once

#include <cstdint>
#include <span>

#include "checkpoint/model/weight.h"

namespace blockscale {

// Sets the tile, the scales' layout and the nibbles' order of a weight whose format and shape are known. Fails if the
// scales' shape fits no layout, or if two layouts fit and nothing says which is meant.
void find_scale_layout(std::span<const Declaration> declarations, Weight& weight);

// Writes one scale for each block of a row, for a weight whose file does not hold them so.
void read_scale_row(const Weight& weight, int64_t index, int64_t row, uint8_t* scales);

}  // namespace blockscale
