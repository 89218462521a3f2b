// How a back end lays out its weights. A group is one matrix, or an expert's gate and up together.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

#include "arch/device.h"
#include "formats/dtype.h"
#include "formats/matrix.h"
#include "formats/weight_rounding.h"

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

// The even and the odd rows of a group, each with its own global scale. Scales are linear.
struct GroupSource {
  struct Half {
    ScaledMatrix weight;
    const float* bias = nullptr;  // Null means zeros.
    int64_t bias_stride = 1;
  };
  std::array<Half, 2> halves;

  constexpr const uint8_t* codes(int64_t row) const { return halves[row % 2].weight.row_codes(row / 2); }
  constexpr const uint8_t* scales(int64_t row) const {
    const ScaledMatrix& weight = halves[row % 2].weight;
    return weight.scales + row / 2 * weight.scales_stride_bytes;
  }
  constexpr GlobalScale global_scale(int64_t row) const { return halves[row % 2].weight.global_scale; }
  constexpr float bias(int64_t row) const {
    const Half& half = halves[row % 2];
    return half.bias != nullptr ? half.bias[row / 2 * half.bias_stride] : 0.0F;
  }
};

// What a row has beside its codes and scales.
struct RowTerms {
  double multiplier = 1;  // The source's GlobalScale::multiplier(), unrounded.
  float bias = 0;
};

// Every pointer is to one GPU's memory.
struct PackJob {
  GroupShape shape;
  GroupSource source;
  std::byte* group = nullptr;
};

// Rows first_row, first_row + row_step, ... of a group become the rows of `output`, whose scales are linear.
struct RestoreJob {
  GroupShape shape;
  const std::byte* group = nullptr;
  int64_t first_row = 0;
  int64_t row_step = 1;
  OutputMatrix output;    // Its global scale is written unless its address is null.
  float* bias = nullptr;  // It may be null.

  BLOCKSCALE_HOST_DEVICE void write_terms(int64_t row, const RowTerms& terms) const {
    if (bias != nullptr) memcpy(bias + row, &terms.bias, sizeof *bias);
    if (row == 0) output.global_scale.write(terms.multiplier);
  }
};

// These give the same bytes as Packing's own functions. They use the default stream, and wait for it.
struct GpuPacker {
  bool (*holds_exactly)(const Device&, std::span<const PackJob>);
  void (*pack)(const Device&, std::span<const PackJob>);
  void (*restore)(const Device&, const RestoreJob&);
};

// Into a group of a packing that has odd rows: see cuda/weights/odd_rows.h.
struct OddRowOffsets {
  int64_t biases = 0;
  int64_t bands = 0;
  int64_t trailer = 0;  // 0 in any other packing.
};

// Its own functions take host memory.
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
  GpuPacker on_gpu;  // Null for the CPU's layouts.
  // What its forward kernels, and so `unpack`, do to the weights that it holds.
  WeightRounding rounding = WeightRounding::kNone;
  // A packing that holds more, and that the same kernels read if a patch follows them. It may be null.
  const Packing* with_odd_rows = nullptr;
  OddRowOffsets (*odd_row_offsets)(const GroupShape&) = nullptr;  // Only such a packing has this.
};

}  // namespace blockscale
