#include "kernels/blackwell/tile_layout.h"
#include "kernels/cuda/weights/packer.h"

namespace blockscale::blackwell {
namespace {

using cuda::read_at;
using cuda::Share;
using cuda::Survey;
using cuda::bands::kHeaderBytes;

struct Header {
  cuda::bands::Header rounded;        // What the kernels read.
  std::array<double, 2> multipliers;  // Of the even and the odd rows.
};

constexpr TileLayout layout_of(const GroupShape& shape) { return {shape.format, shape.rows, shape.k, shape.has_bias}; }

constexpr int64_t code_offset(const TileLayout& layout, int64_t row, int64_t byte) {
  const int64_t tile = row / kTaskRows * layout.chunks() + byte / layout.line_bytes();
  return layout.codes_offset(tile) + TileLayout::line_of(row) * layout.line_bytes() + byte % layout.line_bytes();
}

constexpr int64_t scale_offset(const TileLayout& layout, int64_t row, int64_t block) {
  return layout.scales_offset(row / kTaskRows * layout.chunks()) +
         tiled_scale_offset(TileLayout::line_of(row), block, 0);
}

// Calls move(offset in the group, offset in the row, bytes) for runs of a row's codes, and then of its scales.
template <class MoveCodes, class MoveScales>
BLOCKSCALE_HOST_DEVICE void move_row(const TileLayout& layout, int64_t row, Share share, MoveCodes move_codes,
                                     MoveScales move_scales) {
  cuda::for_each_run(code_bytes(layout.format, layout.k), 64, share,
                     [&](int64_t byte, int64_t count) { move_codes(code_offset(layout, row, byte), byte, count); });
  cuda::for_each_run(blocks_in(layout.format, layout.k), 4, share, [&](int64_t block, int64_t count) {
    move_scales(scale_offset(layout, row, block), block, count);
  });
}

struct TileRules {
  static int64_t group_bytes(const GroupShape& shape) { return layout_of(shape).bytes(); }

  // The tensor cores take NVFP4's scales as unsigned.
  BLOCKSCALE_HOST_DEVICE static Survey survey_row(const GroupShape& shape, const GroupSource& source, int64_t row,
                                                  Share share) {
    const uint8_t* const scales = source.scales(row);
    uint32_t any = 0;
    for (int64_t block = share.first; shape.format == Format::kNvfp4 && block < shape.k / 16; block += share.step)
      any |= scales[block];
    return {.unfit = any >> 7};
  }

  static std::optional<Header> decide(const GroupShape&, const GroupSource& source, const cuda::Surveys& surveys) {
    Header header{};
    for (const int parity : {0, 1}) {
      if (surveys[parity].unfit != 0) return std::nullopt;
      header.multipliers[parity] = source.global_scale(parity).multiplier();
      header.rounded.multipliers[parity] = static_cast<float>(header.multipliers[parity]);
    }
    return header;
  }

  BLOCKSCALE_HOST_DEVICE static void pack_pair(const GroupShape& shape, const GroupSource& source, const Header& header,
                                               int64_t pair, Share share, std::byte* group) {
    if (share.first == 0) {
      if (pair == 0) cuda::write_at(group, header);
      cuda::write_biases(shape, source, pair, group + kHeaderBytes);
    }
    for (int64_t row = 2 * pair; row < std::min(2 * pair + 2, shape.rows); ++row) {
      move_row(
          layout_of(shape), row, share,
          [&](int64_t to, int64_t from, int64_t bytes) { memcpy(group + to, source.codes(row) + from, bytes); },
          [&](int64_t to, int64_t from, int64_t bytes) { memcpy(group + to, source.scales(row) + from, bytes); });
    }
  }

  BLOCKSCALE_HOST_DEVICE static RowTerms restore_row(const GroupShape& shape, const std::byte* group, int64_t row,
                                                     Share share, uint8_t* codes, uint8_t* scales) {
    move_row(
        layout_of(shape), row, share,
        [&](int64_t from, int64_t to, int64_t bytes) { memcpy(codes + to, group + from, bytes); },
        [&](int64_t from, int64_t to, int64_t bytes) { memcpy(scales + to, group + from, bytes); });
    return {read_at<Header>(group).multipliers[row % 2], cuda::read_bias(shape, row, group + kHeaderBytes)};
  }

  static double unpack(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
    const TileLayout layout = layout_of(shape);
    const auto* bytes = reinterpret_cast<const uint8_t*>(group);
    const uint8_t* const two = bytes + code_offset(layout, row, code_bytes(shape.format, col - col % 2));
    return double{decode(code_at(two, col % 2, shape.format), element_of(shape.format))} *
           decode_scale(bytes[scale_offset(layout, row, col / block_size(shape.format))], shape.format);
  }
};

}  // namespace

const Packing kTilePacking = cuda::packing_by<TileRules>("blackwell_tiles");

}  // namespace blockscale::blackwell
