// Rows whose scales a layout cannot fold. docs/internals/layouts.md says which those are.
//
// Such a pair of rows keeps the checkpoint's own bytes, in the places that its folded ones would have had. The tuned
// kernels multiply those as if they were folded, and kernels/cuda/moe/patch.cu then writes the right values over
// theirs.
#pragma once

#include "kernels/cuda/weights/band_layout.h"
#include "kernels/cuda/weights/packing_rules.h"

namespace blockscale::cuda::odd {

using namespace bands;

// The trailer ends a group. It is the source's two global scales, and then a byte for each pair that is 1 if it is odd.
using GlobalScales = std::array<double, 2>;
constexpr int64_t flag_offset(const OddRowOffsets& offsets, int64_t row) {
  return offsets.trailer + int64_t{sizeof(GlobalScales)} + row / 2;
}

// Where an odd row's bytes lie in its group. Those of 64 k are adjacent.
struct Row {
  constexpr Row(const GroupShape& shape, const OddRowOffsets& offsets, int64_t row)
      : format_(shape.format),
        band_(offsets.bands + row / kBandRows * band_bytes(shape.format, shape.k)),
        row_(static_cast<int>(row % kBandRows)) {}

  constexpr int64_t band() const { return band_; }
  constexpr int64_t codes(int64_t k) const {
    const int of_row = codes_offset(row_ / 2, 0) + row_ % 2 * (is_fp4(format_) ? kChunkK / 2 : kPlaneBytes);
    return chunk(k) + of_row + code_bytes(format_, k % kChunkK);
  }
  constexpr int64_t scale(int64_t k) const {
    const auto block = static_cast<int>(k % kChunkK) / block_size(format_);
    return chunk(k) + scales_offset(format_, row_ / 2) + scale_byte_index(row_, block);
  }

 private:
  constexpr int64_t chunk(int64_t k) const { return band_ + k / kChunkK * chunk_bytes(format_); }

  Format format_;
  int64_t band_;
  int row_;
};

// The twin of a layout, with odd rows. Beside the rules of packing_rules.h, it needs these of the layout:
//   offsets(shape)
//   decide_for_most(shape, source, surveys)           a decision that most rows fold under, or nothing to decline
//   folds(shape, source, decision, row)
//   pack_terms(shape, source, decision, pair, group)  writes what a pair has beside its codes and scales
template <class Folded>
struct Rules {
  struct Decision {
    DecisionOf<Folded> folded;
    GlobalScales globals;
  };

  static constexpr OddRowOffsets offsets(const GroupShape& shape) { return Folded::offsets(shape); }

  static int64_t group_bytes(const GroupShape& shape) {
    return round_up(flag_offset(offsets(shape), round_up(shape.rows, kBandRows)), 128);
  }

  BLOCKSCALE_HOST_DEVICE static Survey survey_row(const GroupShape& shape, const GroupSource& source, int64_t row,
                                                  Share share) {
    Survey survey = Folded::survey_row(shape, source, row, share);
    const int64_t last_pair = (shape.rows - 1 - row % 2) / 2;
    for (int sample = 0; sample < 3; ++sample)
      survey.samples[sample] = row / 2 == sample * last_pair / 2 ? survey.largest : 0;
    return survey;
  }

  static std::optional<Decision> decide(const GroupShape& shape, const GroupSource& source, const Surveys& surveys) {
    const auto folded = Folded::decide_for_most(shape, source, surveys);
    if (!folded) return std::nullopt;
    return Decision{*folded, {source.global_scale(0).multiplier(), source.global_scale(1).multiplier()}};
  }

  BLOCKSCALE_HOST_DEVICE static void pack_pair(const GroupShape& shape, const GroupSource& source,
                                               const Decision& decision, int64_t pair, Share share, std::byte* group) {
    const int64_t last_row = std::min(2 * pair + 1, shape.rows - 1);
    if (share.first == 0 && pair == 0) write_at(group + offsets(shape).trailer, decision.globals);
    if (Folded::folds(shape, source, decision.folded, 2 * pair) &&
        Folded::folds(shape, source, decision.folded, last_row))
      return Folded::pack_pair(shape, source, decision.folded, pair, share, group);
    if (share.first == 0) {
      Folded::pack_terms(shape, source, decision.folded, pair, group);
      group[flag_offset(offsets(shape), 2 * pair)] = std::byte{1};
    }
    for (int64_t row = 2 * pair; row <= last_row; ++row) {
      for_each_block(shape, row, share, [&](int64_t block, int64_t codes, int64_t scale, int64_t bytes) {
        memcpy(group + codes, source.codes(row) + block * bytes, bytes);
        group[scale] = std::byte{source.scales(row)[block]};
      });
    }
  }

  BLOCKSCALE_HOST_DEVICE static RowTerms restore_row(const GroupShape& shape, const std::byte* group, int64_t row,
                                                     Share share, uint8_t* codes, uint8_t* scales) {
    if (!is_odd(shape, group, row)) return Folded::restore_row(shape, group, row, share, codes, scales);
    for_each_block(shape, row, share, [&](int64_t block, int64_t from, int64_t scale, int64_t bytes) {
      memcpy(codes + block * bytes, group + from, bytes);
      scales[block] = read_at<uint8_t>(group + scale);
    });
    return {read_at<GlobalScales>(group + offsets(shape).trailer)[row % 2],
            read_bias(shape, row, group + offsets(shape).biases)};
  }

  static double unpack(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
    if (!is_odd(shape, group, row)) return Folded::unpack(shape, group, row, col);
    const Row place(shape, offsets(shape), row);
    const auto* const bytes = reinterpret_cast<const uint8_t*>(group);
    const uint32_t code = code_at(bytes + place.codes(col / 16 * 16), col % 16, shape.format);
    return double{decode(code, element_of(shape.format))} * decode_scale(bytes[place.scale(col)], shape.format);
  }

 private:
  BLOCKSCALE_HOST_DEVICE static bool is_odd(const GroupShape& shape, const std::byte* group, int64_t row) {
    return group[flag_offset(offsets(shape), row)] != std::byte{0};
  }

  // Calls visit(block, offset of its codes, offset of its scale, bytes of its codes).
  template <class Visit>
  BLOCKSCALE_HOST_DEVICE static void for_each_block(const GroupShape& shape, int64_t row, Share share, Visit visit) {
    const Row place(shape, offsets(shape), row);
    const int size = block_size(shape.format);
    for (int64_t block = share.first; block < shape.k / size; block += share.step)
      visit(block, place.codes(block * size), place.scale(block * size), code_bytes(shape.format, size));
  }
};

}  // namespace blockscale::cuda::odd
