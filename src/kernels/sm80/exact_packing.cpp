#include "kernels/sm80/exact_packing.h"

#include <cstring>

namespace blockscale::sm80 {
namespace {

ExactLayout layout_of(const GroupShape& shape) { return {shape.format, shape.rows, shape.k, shape.has_bias}; }

int64_t group_bytes(const GroupShape& shape) { return layout_of(shape).bytes(); }

void pack(const GroupShape& shape, const GroupSource& source, std::byte* group) {
  const ExactLayout layout = layout_of(shape);
  const std::array multipliers{source.global_scale(0).multiplier(), source.global_scale(1).multiplier()};
  std::memcpy(group, multipliers.data(), sizeof multipliers);
  for (int64_t row = 0; row < shape.rows; ++row) {
    if (shape.has_bias) {
      const float bias = source.bias(row);
      std::memcpy(group + ExactLayout::kBiasOffset + row * sizeof bias, &bias, sizeof bias);
    }
    std::memcpy(group + layout.codes_offset(row), source.codes(row), code_bytes(shape.format, shape.k));
    std::memcpy(group + layout.scales_offset(row), source.scales(row), shape.k / block_size(shape.format));
  }
  const int64_t used = layout.scales_offset(shape.rows);
  std::memset(group + used, 0, layout.bytes() - used);
}

double unpack(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
  const ExactLayout layout = layout_of(shape);
  const auto* bytes = reinterpret_cast<const uint8_t*>(group);
  const double element = decode(code_at(bytes + layout.codes_offset(row), col, shape.format), element_of(shape.format));
  return element * decode_scale(bytes[layout.scales_offset(row) + col / block_size(shape.format)], shape.format);
}

RowTerms restore_row(const GroupShape& shape, const std::byte* group, int64_t row, uint8_t* codes, uint8_t* scales) {
  const ExactLayout layout = layout_of(shape);
  std::memcpy(codes, group + layout.codes_offset(row), code_bytes(shape.format, shape.k));
  std::memcpy(scales, group + layout.scales_offset(row), shape.k / block_size(shape.format));
  RowTerms terms;
  std::memcpy(&terms.multiplier, group + row % 2 * sizeof(double), sizeof(double));
  if (shape.has_bias) std::memcpy(&terms.bias, group + ExactLayout::kBiasOffset + row * sizeof(float), sizeof(float));
  return terms;
}

}  // namespace

const Packing kExactPacking{
    .name = "sm80_exact", .group_bytes = group_bytes, .pack = pack, .unpack = unpack, .restore_row = restore_row};

}  // namespace blockscale::sm80
