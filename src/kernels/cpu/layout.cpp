#include "kernels/cpu/layout.h"

#include <algorithm>
#include <cstring>

#include "base/parallel.h"

namespace blockscale::cpu {
namespace {

int64_t group_bytes(const GroupShape& shape) { return GroupLayout{shape}.bytes(); }

// The sizes are constants, so that each copy is one move.
template <int64_t kUnitBytes, int64_t kScaleBytes>
void pack_slab(const GroupLayout& layout, const GroupSource& source, int64_t slab, std::byte* group) {
  const Format format = layout.shape.format;
  const int64_t width = layout.slab_width(slab);
  const int64_t units = block_units(format);
  std::array<const uint8_t*, kSlabRows> codes{};
  std::array<const uint8_t*, kSlabRows> scales{};
  for (int64_t row = 0; row < width; ++row) {
    codes[row] = source.codes(slab * kSlabRows + row);
    scales[row] = source.scales(slab * kSlabRows + row);
  }
  for (int64_t block = 0, blocks = layout.blocks(); block < blocks; ++block) {
    std::byte* const start = group + layout.block_offset(slab, block);
    for (int64_t row = 0; row < width; ++row) {
      std::memcpy(start + row * kScaleBytes, scales[row] + block * kScaleBytes, kScaleBytes);
      const uint8_t* const from = codes[row] + block * units * kUnitBytes;
      for (int64_t unit = 0; unit < units; ++unit) {
        std::memcpy(start + unit_offset(format, width, unit, row), from + unit * kUnitBytes, kUnitBytes);
      }
    }
  }
}

void pack(const GroupShape& shape, const GroupSource& source, std::byte* group) {
  const GroupLayout layout{shape};
  const auto pack_one = with_weight_format(
      shape.format, [](auto format) { return &pack_slab<unit_bytes(format), bytes_per_scale(format)>; });
  parallel_for(layout.slabs(), [&](int64_t slab, int) { pack_one(layout, source, slab, group); });

  const int64_t slabs_end = shape.rows * layout.row_bytes();
  std::memset(group + slabs_end, 0, layout.bytes() - slabs_end);
  const Multipliers multipliers{source.global_scale(0).multiplier(), source.global_scale(1).multiplier()};
  std::memcpy(group + layout.multipliers_offset(), &multipliers, sizeof(multipliers));
  if (!shape.has_bias) return;
  auto* const bias = reinterpret_cast<float*>(group + layout.bias_offset());
  for (int64_t row = 0; row < shape.rows; ++row) bias[row] = source.bias(row);
}

double unpack(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
  const GroupLayout layout{shape};
  const Format format = shape.format;
  const int64_t slab = row / kSlabRows;
  const int64_t lane = row % kSlabRows;
  const int64_t unit = col % block_size(format) / unit_codes(format);
  const auto* block = reinterpret_cast<const uint8_t*>(group + layout.block_offset(slab, col / block_size(format)));
  const uint8_t* codes = block + unit_offset(format, layout.slab_width(slab), unit, lane);
  const double element = decode(code_at(codes, col % unit_codes(format), format), element_of(format));
  return element * scale_in_row(format, block, lane);
}

RowTerms restore_row(const GroupShape& shape, const std::byte* group, int64_t row, uint8_t* codes, uint8_t* scales) {
  const GroupLayout layout{shape};
  const Format format = shape.format;
  const int64_t slab = row / kSlabRows;
  const int64_t lane = row % kSlabRows;
  for (int64_t block = 0; block < layout.blocks(); ++block) {
    const auto* start = reinterpret_cast<const uint8_t*>(group + layout.block_offset(slab, block));
    scales = std::copy_n(start + lane * bytes_per_scale(format), bytes_per_scale(format), scales);
    for (int64_t unit = 0; unit < block_units(format); ++unit) {
      codes = std::copy_n(start + unit_offset(format, layout.slab_width(slab), unit, lane), unit_bytes(format), codes);
    }
  }
  RowTerms terms;
  std::memcpy(&terms.multiplier, group + layout.multipliers_offset() + row % 2 * sizeof(double), sizeof(double));
  if (shape.has_bias) std::memcpy(&terms.bias, group + layout.bias_offset() + row * sizeof(float), sizeof(float));
  return terms;
}

}  // namespace

constinit const Packing kSlabPacking{
    .name = "cpu_slabs", .group_bytes = group_bytes, .pack = pack, .unpack = unpack, .restore_row = restore_row};

}  // namespace blockscale::cpu
