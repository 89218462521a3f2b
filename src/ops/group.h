// From a caller's matrices to the groups that a Packing takes.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "arch/device.h"
#include "kernels/packing.h"

namespace blockscale {

// Whether `data` is in the memory of `device`, a GPU. Fails if it is in another GPU's.
bool is_on_gpu(const void* data, const Device& device, std::string_view name);

struct LinearSpec {
  Format format;
  int64_t rows;
  int64_t cols;
  bool has_bias;
};

// Fails unless `linear` is a sound matrix of that kind. Tiled scales and float scales must be in host memory.
void check_linear(const Linear& linear, const LinearSpec& spec, const Device& device, std::string_view name);

// Names the parts of checked matrices that make one group. It owns nothing.
class Group {
 public:
  // Columns [piece * shape.k, (piece + 1) * shape.k) of a matrix. The pieces' products are summed, so only the first
  // has the bias.
  static Group plain(const GroupShape& shape, const Linear& linear, int64_t piece = 0);
  // These two take piece `piece` of the rows of each matrix.
  static Group ungated(const GroupShape& shape, const Linear& up, int64_t piece = 0);
  static Group gated(const GroupShape& shape, const Linear& gate, const Linear& up, int64_t piece = 0);

  const GroupShape& shape() const { return shape_; }

  bool has_source_on(const Device& device) const;

  // Tiled scales are untiled into `scratch`, which the result then points into.
  GroupSource source(std::vector<uint8_t>& scratch) const;

 private:
  struct Window {
    const Linear* linear;
    int64_t first_row;
    int64_t row_step;
    int64_t first_col;
  };

  Group(const GroupShape& shape, const Window& even, const Window& odd) : shape_(shape), windows_{even, odd} {}
  GroupSource::Half half(const Window& window, int64_t rows, uint8_t* untiled) const;

  GroupShape shape_;
  std::array<Window, 2> windows_;
};

}  // namespace blockscale
