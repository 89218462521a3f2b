#include <algorithm>
#include <cstring>
#include <span>

#include "base/parallel.h"
#include "kernels/blackwell/tile_layout.h"

namespace blockscale::blackwell {
namespace {

using cuda::bands::kHeaderBytes;

struct Header {
  cuda::bands::Header rounded;        // What the kernels read.
  std::array<double, 2> multipliers;  // Of the even and the odd rows.
};

TileLayout layout_of(const GroupShape& shape) { return {shape.format, shape.rows, shape.k, shape.has_bias}; }

int64_t group_bytes(const GroupShape& shape) { return layout_of(shape).bytes(); }

int64_t code_offset(const TileLayout& layout, int64_t row, int64_t col) {
  const int64_t tile = row / kTaskRows * layout.stages() + col / kScaledK;
  return layout.codes_offset(tile) + TileLayout::line_of(row) * layout.line_bytes() +
         code_bytes(layout.format, col % kScaledK);
}

int64_t scale_offset(const TileLayout& layout, int64_t row, int64_t block) {
  return layout.scales_offset(row / kTaskRows * layout.stages()) +
         tiled_scale_offset(TileLayout::line_of(row), block, 0);
}

// Calls move(offset in the group, offset in the row, bytes) for each run of a row's codes, or of its scales.
template <class Move>
void for_each_code_run(const TileLayout& layout, int64_t row, Move move) {
  for (int64_t col = 0; col < layout.k; col += kScaledK) {
    move(code_offset(layout, row, col), code_bytes(layout.format, col),
         code_bytes(layout.format, std::min<int64_t>(kScaledK, layout.k - col)));
  }
}

template <class Move>
void for_each_scale_run(const TileLayout& layout, int64_t row, Move move) {
  const int64_t blocks = layout.k / block_size(layout.format);
  for (int64_t block = 0; block < blocks; block += 4)
    move(scale_offset(layout, row, block), block, std::min<int64_t>(4, blocks - block));
}

// The tensor cores take NVFP4's scales as unsigned.
bool holds_exactly(const GroupShape& shape, const GroupSource& source) {
  for (int64_t row = 0; row < shape.rows && shape.format == Format::kNvfp4; ++row) {
    const std::span scales(source.scales(row), shape.k / block_size(shape.format));
    if (std::ranges::any_of(scales, [](uint8_t scale) { return scale >= 0x80; })) return false;
  }
  return true;
}

void pack(const GroupShape& shape, const GroupSource& source, std::byte* group) {
  const TileLayout layout = layout_of(shape);
  std::memset(group, 0, layout.bytes());
  Header header{};
  for (const int half : {0, 1}) {
    header.multipliers[half] = source.global_scale(half).multiplier();
    header.rounded.multipliers[half] = static_cast<float>(header.multipliers[half]);
  }
  std::memcpy(group, &header, sizeof(header));
  parallel_for(ceil_div(shape.rows, kTaskRows), [&](int64_t task, int /*thread*/) {
    for (int64_t row = task * kTaskRows; row < std::min((task + 1) * kTaskRows, shape.rows); ++row) {
      const float bias = source.bias(row);
      if (shape.has_bias) std::memcpy(group + kHeaderBytes + row * sizeof(bias), &bias, sizeof(bias));
      for_each_code_run(layout, row, [&](int64_t to, int64_t from, int64_t bytes) {
        std::memcpy(group + to, source.codes(row) + from, bytes);
      });
      for_each_scale_run(layout, row, [&](int64_t to, int64_t from, int64_t bytes) {
        std::memcpy(group + to, source.scales(row) + from, bytes);
      });
    }
  });
}

double unpack(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
  const TileLayout layout = layout_of(shape);
  const auto* bytes = reinterpret_cast<const uint8_t*>(group);
  const uint32_t code = code_at(bytes + code_offset(layout, row, col - col % 2), col % 2, shape.format);
  return double{decode(code, element_of(shape.format))} *
         decode_scale(bytes[scale_offset(layout, row, col / block_size(shape.format))], shape.format);
}

RowTerms restore_row(const GroupShape& shape, const std::byte* group, int64_t row, uint8_t* codes, uint8_t* scales) {
  const TileLayout layout = layout_of(shape);
  for_each_code_run(layout, row,
                    [&](int64_t from, int64_t to, int64_t bytes) { std::memcpy(codes + to, group + from, bytes); });
  for_each_scale_run(layout, row,
                     [&](int64_t from, int64_t to, int64_t bytes) { std::memcpy(scales + to, group + from, bytes); });
  Header header{};
  std::memcpy(&header, group, sizeof(header));
  RowTerms terms{header.multipliers[row % 2]};
  if (shape.has_bias) std::memcpy(&terms.bias, group + kHeaderBytes + row * sizeof(float), sizeof(float));
  return terms;
}

}  // namespace

const Packing kTilePacking{.name = "blackwell_tiles",
                           .group_bytes = group_bytes,
                           .holds_exactly = holds_exactly,
                           .pack = pack,
                           .unpack = unpack,
                           .restore_row = restore_row};

}  // namespace blockscale::blackwell
