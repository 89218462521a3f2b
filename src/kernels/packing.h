// How a back end lays out its weights. Packing runs on the host, one group (expert) at a time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "formats/dtype.h"
#include "formats/matrix.h"

namespace blockscale {

// One group's weights. A gated group has 2 x intermediate rows: even rows are the gate's, odd rows the up's.
struct GroupShape {
  Format format = Format::kNvfp4;
  DType dtype = DType::kBf16;  // The type of the activations, into which the weights are decoded.
  int64_t rows = 0;
  int64_t k = 0;
  bool has_bias = false;
  bool gated = false;
};

// The even and the odd rows of a group, each with its own global scale. Scales are linear, and in host memory.
struct GroupSource {
  struct Half {
    ScaledMatrix weight;
    const float* bias = nullptr;  // Null means zeros.
    int64_t bias_stride = 1;
  };
  std::array<Half, 2> halves;

  const uint8_t* codes(int64_t row) const { return halves[row % 2].weight.row_codes(row / 2); }
  const uint8_t* scales(int64_t row) const {
    const ScaledMatrix& weight = halves[row % 2].weight;
    return weight.scales + row / 2 * weight.scales_stride_bytes;
  }
  GlobalScale global_scale(int64_t row) const { return halves[row % 2].weight.global_scale; }
  float bias(int64_t row) const {
    const Half& half = halves[row % 2];
    return half.bias != nullptr ? half.bias[row / 2 * half.bias_stride] : 0.0F;
  }
};

// What a row has beside its codes and scales.
struct RowTerms {
  double multiplier = 1;  // The source's GlobalScale::multiplier(), unrounded.
  float bias = 0;
};

struct Packing {
  std::string_view name;
  // A multiple of 128. Groups lie end to end.
  int64_t (*group_bytes)(const GroupShape&);
  // Whether the layout holds these very values. Null if it holds any.
  bool (*holds_exactly)(const GroupShape&, const GroupSource&);
  // Writes every byte of the group, and may use parallel_for.
  void (*pack)(const GroupShape&, const GroupSource&, std::byte* group);
  // Returns element times block scale, without the global scale. Only tests call it: it runs the kernels' own decoder
  // on the host.
  double (*unpack)(const GroupShape&, const std::byte* group, int64_t row, int64_t col);
  // Writes a row's codes and linear scales as the source had them. Only a block whose values are all zeros may differ.
  RowTerms (*restore_row)(const GroupShape&, const std::byte* group, int64_t row, uint8_t* codes, uint8_t* scales);
};

}  // namespace blockscale
