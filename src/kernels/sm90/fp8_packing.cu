#include "kernels/cuda/weights/packer.h"
#include "kernels/sm90/fp8_layout.h"

namespace blockscale::sm90::fp8 {
namespace {

using namespace cuda;

constexpr int kBlock = block_size(Format::kMxfp4);
constexpr int kBlockBytes = kBlock / 2;
constexpr int kChunkBlocks = kChunkK / kBlock;

// Offsets into a group.
struct BlockPlace {
  constexpr BlockPlace(const GroupShape& shape, int64_t row_of_group, int64_t block_of_row)
      : chunk(first_band_offset(shape.rows, shape.has_bias) +
              row_of_group / kBandRows * band_bytes(Format::kMxfp4, shape.k) +
              block_of_row / kChunkBlocks * kChunkBytes),
        row(static_cast<int>(row_of_group % kBandRows)),
        block(static_cast<int>(block_of_row % kChunkBlocks)) {}

  constexpr int64_t word(int t) const { return chunk + word_offset(row, block, t); }
  constexpr int64_t scale() const {
    return chunk + scales_offset(Format::kMxfp4, row / 2) + scale_byte_index(row, block);
  }

  int64_t chunk;
  int row;
  int block;
};

BLOCKSCALE_HOST_DEVICE void pack_row(const GroupShape& shape, const GroupSource& source, int64_t row, Share share,
                                     std::byte* group) {
  const Survey whole_row = survey_mx_row(shape, source, row, {});
  const int largest = whole_row.is_empty() ? 127 : static_cast<int>(whole_row.largest);
  if (share.first == 0) write_at(group + row * sizeof(float), decode_e8m0(largest - kGain));
  const uint8_t* const scales = source.scales(row);
  const uint8_t* const codes = source.codes(row);
  for (int64_t block = share.first; block < shape.k / kBlock; block += share.step) {
    const BlockPlace place(shape, row, block);
    group[place.scale()] = static_cast<std::byte>(std::max(std::min(scales[block] - largest, 0) + kDepth, 0));
    for (int t = 0; t < 4; ++t) {
      uint32_t word = 0;
      for (int value = 0; value < 8; ++value) {
        const uint32_t code = code_at(codes + block * kBlockBytes, word_k(t, value), Format::kMxfp4);
        word |= placed(code, value);
      }
      write_at(group + place.word(t), word);
    }
  }
}

struct Fp8Rules {
  struct EachRowDecides {};

  static constexpr OddRowOffsets offsets(const GroupShape& shape) { return fp8::odd_row_offsets(shape); }
  static int64_t group_bytes(const GroupShape& shape) { return offsets(shape).trailer; }

  // A row folds if its scales lie close enough, and its multiplier is normal.
  BLOCKSCALE_HOST_DEVICE static Survey survey_row(const GroupShape& shape, const GroupSource& source, int64_t row,
                                                  Share) {
    Survey survey = survey_mx_row(shape, source, row, {});
    if (!survey.is_empty() && (survey.largest - survey.least() > kDepth || survey.largest <= kGain)) survey.unfit = 1;
    return survey;
  }

  static std::optional<EachRowDecides> decide(const GroupShape&, const GroupSource&, const Surveys& surveys) {
    return surveys[0].unfit == 0 && surveys[1].unfit == 0 ? std::optional(EachRowDecides{}) : std::nullopt;
  }

  // With more odd rows, their patch would cost more than the 16-bit kernels do.
  static std::optional<EachRowDecides> decide_for_most(const GroupShape& shape, const GroupSource&,
                                                       const Surveys& surveys) {
    return surveys[0].unfit + surveys[1].unfit <= 2 + shape.rows / 1024 ? std::optional(EachRowDecides{})
                                                                        : std::nullopt;
  }

  BLOCKSCALE_HOST_DEVICE static bool folds(const GroupShape& shape, const GroupSource& source, EachRowDecides,
                                           int64_t row) {
    return survey_row(shape, source, row, {}).unfit == 0;
  }

  BLOCKSCALE_HOST_DEVICE static void pack_terms(const GroupShape& shape, const GroupSource& source, EachRowDecides,
                                                int64_t pair, std::byte* group) {
    write_biases(shape, source, pair, group + biases_offset(shape.rows));
  }

  BLOCKSCALE_HOST_DEVICE static void pack_pair(const GroupShape& shape, const GroupSource& source, EachRowDecides,
                                               int64_t pair, Share share, std::byte* group) {
    if (share.first == 0) pack_terms(shape, source, {}, pair, group);
    for (int64_t row = 2 * pair; row < std::min(2 * pair + 2, shape.rows); ++row)
      pack_row(shape, source, row, share, group);
  }

  BLOCKSCALE_HOST_DEVICE static RowTerms restore_row(const GroupShape& shape, const std::byte* group, int64_t row,
                                                     Share share, uint8_t* codes, uint8_t* scales) {
    const int largest = (magnitude_bits(read_at<float>(group + row * sizeof(float))) >> 23) + kGain;
    for (int64_t block = share.first; block < shape.k / kBlock; block += share.step) {
      const BlockPlace place(shape, row, block);
      scales[block] = static_cast<uint8_t>(std::max(read_at<uint8_t>(group + place.scale()) + largest - kDepth, 0));
      for (int t = 0; t < 4; ++t) {
        const auto word = read_at<uint32_t>(group + place.word(t));
        for (int value = 0; value < 8; value += 2)
          codes[block * kBlockBytes + word_k(t, value) / 2] =
              static_cast<uint8_t>(code_in(word, value) | code_in(word, value + 1) << 4);
      }
    }
    return {.bias = read_bias(shape, row, group + biases_offset(shape.rows))};
  }

  // The kernel's own steps.
  static double unpack(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
    const BlockPlace place(shape, row, col / kBlock);
    const auto k = static_cast<int>(col % kBlock);
    const auto words =
        decode_word(read_at<uint32_t>(group + place.word(k % 16 / 4)), read_at<uint8_t>(group + place.scale()));
    return double{decode(words[k / 16] >> k % 4 * 8 & 0xFF, e4m3())} * read_at<float>(group + row * sizeof(float));
  }
};

}  // namespace

const Packing kPackingWithOddRows = packing_with_odd_rows<Fp8Rules>("hopper_fp8_bands_with_odd_rows");
const Packing kPacking = packing_by<Fp8Rules>("hopper_fp8_bands", kPackingWithOddRows);

}  // namespace blockscale::sm90::fp8
