#include "kernels/cuda/weights/packer.h"
#include "kernels/sm80/exact_packing.h"

namespace blockscale::sm80 {
namespace {

using namespace cuda;

constexpr ExactLayout layout_of(const GroupShape& shape) { return {shape.format, shape.rows, shape.k, shape.has_bias}; }

BLOCKSCALE_HOST_DEVICE void copy_share(void* to, const void* from, int64_t bytes, Share share) {
  for_each_run(bytes, 16, share, [&](int64_t first, int64_t count) {
    memcpy(static_cast<std::byte*>(to) + first, static_cast<const std::byte*>(from) + first, count);
  });
}

struct ExactRules {
  using Multipliers = std::array<double, 2>;

  static int64_t group_bytes(const GroupShape& shape) { return layout_of(shape).bytes(); }

  BLOCKSCALE_HOST_DEVICE static Survey survey_row(const GroupShape&, const GroupSource&, int64_t, Share) { return {}; }

  static std::optional<Multipliers> decide(const GroupShape&, const GroupSource& source, const Surveys&) {
    return Multipliers{source.global_scale(0).multiplier(), source.global_scale(1).multiplier()};
  }

  BLOCKSCALE_HOST_DEVICE static void pack_pair(const GroupShape& shape, const GroupSource& source,
                                               const Multipliers& multipliers, int64_t pair, Share share,
                                               std::byte* group) {
    const ExactLayout layout = layout_of(shape);
    if (share.first == 0) {
      if (pair == 0) write_at(group, multipliers);
      write_biases(shape, source, pair, group + ExactLayout::kBiasOffset);
    }
    for (int64_t row = 2 * pair; row < std::min(2 * pair + 2, shape.rows); ++row) {
      copy_share(group + layout.codes_offset(row), source.codes(row), code_bytes(shape.format, shape.k), share);
      copy_share(group + layout.scales_offset(row), source.scales(row), blocks_in(shape.format, shape.k), share);
    }
  }

  BLOCKSCALE_HOST_DEVICE static RowTerms restore_row(const GroupShape& shape, const std::byte* group, int64_t row,
                                                     Share share, uint8_t* codes, uint8_t* scales) {
    const ExactLayout layout = layout_of(shape);
    copy_share(codes, group + layout.codes_offset(row), code_bytes(shape.format, shape.k), share);
    copy_share(scales, group + layout.scales_offset(row), blocks_in(shape.format, shape.k), share);
    return {read_at<double>(group + row % 2 * sizeof(double)), read_bias(shape, row, group + ExactLayout::kBiasOffset)};
  }

  static double unpack(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
    const ExactLayout layout = layout_of(shape);
    const auto* bytes = reinterpret_cast<const uint8_t*>(group);
    const double element =
        decode(code_at(bytes + layout.codes_offset(row), col, shape.format), element_of(shape.format));
    return element * decode_scale(bytes[layout.scales_offset(row) + col / block_size(shape.format)], shape.format);
  }
};

}  // namespace

const Packing kExactPacking = packing_by<ExactRules>("sm80_exact");

}  // namespace blockscale::sm80
