// Packs weights into bands. A kernel folds each block's scale into its elements with one 16-bit multiplication, so
// scales are stored relative to a power of two that the epilogue gives back. Rows that this cannot hold are odd.
#include <cmath>

#include "kernels/cuda/weights/band_layout.h"
#include "kernels/cuda/weights/packer.h"

namespace blockscale::cuda::bands {
namespace {

// Under the largest scale, a decoded weight is its element times 2 to this power.
constexpr int mx_gain(const GroupShape& shape) {
  const bool bf16 = shape.dtype == DType::kBf16;
  if (shape.format == Format::kMxfp8E5m2) return bf16 ? 14 : 0;
  return (is_fp4(shape.format) ? 0 : 6) + (bf16 ? 0 : 1);
}

// How many binades below the largest an MX scale may lie: any deeper, and its least element would be rounded. In BF16
// that is far enough for a sum to leave FP32's range, so it holds only where the sums are hardly smaller than the
// results.
constexpr int mx_depth(const GroupShape& shape, int exponent) {
  if (shape.dtype == DType::kBf16) return exponent <= 8 ? 130 : 64;
  if (shape.format == Format::kMxfp8E5m2) return 8;
  return is_fp4(shape.format) ? 24 : 22;
}

constexpr int kNvfp4Exponent = 9;
constexpr uint32_t kNvfp4Rebias = (127 - 20) << 3;

// How the scales of a group's even or odd rows are stored.
//
// NVFP4's become unsigned E5M3 with bias 20, all normal; a zero scale is stored as zero codes. The largest MX scale
// becomes 2^126 in BF16 and 2^15 in FP16, or 1 there with E5M2. Only zero blocks lie outside the window.
struct Folding {
  const GroupShape& shape;
  int exponent;  // A decoded weight times 2^exponent is element times scale.

  constexpr int largest() const { return exponent + 127 + mx_gain(shape); }
  constexpr int f16_top() const { return shape.format == Format::kMxfp8E5m2 ? 15 : 30; }

  // The survey is of one row, or of many.
  constexpr bool holds(const Survey& survey) const {
    if (survey.unfit != 0 || survey.is_empty()) return survey.unfit == 0;
    return static_cast<int>(survey.largest) <= largest() &&
           largest() - static_cast<int>(survey.least()) <= mx_depth(shape, exponent);
  }

  constexpr uint8_t stored(uint32_t byte) const {
    if (shape.format == Format::kNvfp4) return byte == 0 ? 0 : (float_bits(decode(byte, e4m3())) >> 20) - kNvfp4Rebias;
    const int below = std::min(std::max(largest() - static_cast<int>(byte), 0), mx_depth(shape, exponent));
    return shape.dtype == DType::kBf16 ? 253 - below : (f16_top() - below) << 3;
  }

  constexpr uint8_t source(int stored) const {
    if (shape.format == Format::kNvfp4) return encode(float_from_bits((stored + kNvfp4Rebias) << 20), e4m3());
    return largest() - (shape.dtype == DType::kBf16 ? 253 - stored : f16_top() - (stored >> 3));
  }
};

// The header's multipliers are rounded, so the source's own follow it. Only the backward pass reads them.
struct WholeHeader {
  Header rounded;
  std::array<double, 2> multipliers;
};
static_assert(sizeof(WholeHeader) <= kHeaderBytes);

// Puts a checkpoint's byte of two codes at the places of fragment register kRegister.
template <DType kType, int kRegister>
constexpr uint32_t placed(uint32_t byte) {
  constexpr std::array kBits = code_bits(kType)[kRegister];
  const uint32_t halves = byte | byte << 12;
  uint32_t word = 0;
  for (int bit = 0; bit < 4; ++bit) word |= (halves >> bit & 0x10001) << kBits[3 - bit];
  return word;
}

template <DType kType, int kRegister>
constexpr uint8_t displaced(uint32_t word) {
  constexpr std::array kBits = code_bits(kType)[kRegister];
  uint32_t halves = 0;
  for (int bit = 0; bit < 4; ++bit) halves |= (word >> kBits[3 - bit] & 0x10001) << bit;
  return static_cast<uint8_t>(halves | halves >> 12);
}

using Fp4Step = std::array<uint8_t, 8>;

template <DType kType>
constexpr std::array<uint32_t, 4> fp4_words(const Fp4Step& even, const Fp4Step& odd) {
  std::array<uint32_t, 4> words{};
  for (int t = 0; t < 4; ++t) {
    words[t] = placed<kType, 0>(even[t]) | placed<kType, 1>(odd[t]) | placed<kType, 2>(even[t + 4]) |
               placed<kType, 3>(odd[t + 4]);
  }
  return words;
}

template <DType kType>
constexpr void restore_fp4_word(uint32_t word, int t, bool odd, uint8_t* codes) {
  codes[t] = odd ? displaced<kType, 1>(word) : displaced<kType, 0>(word);
  codes[t + 4] = odd ? displaced<kType, 3>(word) : displaced<kType, 2>(word);
}

constexpr int64_t band_offset(const GroupShape& shape, int64_t band) {
  return bands_offset(shape.format, shape.rows, shape.has_bias) + band * band_bytes(shape.format, shape.k);
}

template <Format kFormat>
constexpr int64_t scale_offset(int64_t row, int64_t block) {
  constexpr int kChunkBlocks = kChunkK / block_size(kFormat);
  return block / kChunkBlocks * chunk_bytes(kFormat) + scales_offset(kFormat, static_cast<int>(row % kBandRows / 2)) +
         scale_byte_index(static_cast<int>(row % 2), static_cast<int>(block % kChunkBlocks));
}

template <Format kFormat>
BLOCKSCALE_HOST_DEVICE void pack_rows(const GroupShape& shape, const GroupSource& source, const Header& header,
                                      int64_t first_row, Share share, std::byte* band) {
  const int rows = first_row + 1 < shape.rows ? 2 : 1;
  const std::array codes{source.codes(first_row), source.codes(first_row + rows - 1)};
  const std::array scales{source.scales(first_row), source.scales(first_row + rows - 1)};
  const std::array foldings{Folding{shape, header.exponents[0]}, Folding{shape, header.exponents[1]}};
  for (int64_t step = share.first; step < shape.k / 16; step += share.step) {
    const int64_t block = step * 16 / block_size(kFormat);
    std::array<Fp4Step, 2> fp4{};
    for (int parity = 0; parity < 2; ++parity) {
      if (parity == rows) break;
      const int64_t row = first_row + parity;
      const uint8_t scale = scales[parity][block];
      if (step * 16 % block_size(kFormat) == 0)
        band[scale_offset<kFormat>(row, block)] = std::byte{foldings[parity].stored(scale)};
      if constexpr (is_fp4(kFormat)) {
        if (kFormat != Format::kNvfp4 || scale != 0) memcpy(&fp4[parity], codes[parity] + 8 * step, 8);
      } else {
        for (int t = 0; t < 4; ++t)
          write_at(band + step_word_offset(kFormat, row, step, t), fp8_word(codes[parity] + 16 * step, t));
      }
    }
    if constexpr (is_fp4(kFormat)) {
      const auto words = shape.dtype == DType::kBf16 ? fp4_words<DType::kBf16>(fp4[0], fp4[1])
                                                     : fp4_words<DType::kF16>(fp4[0], fp4[1]);
      for (int t = 0; t < 4; ++t) write_at(band + step_word_offset(kFormat, first_row, step, t), words[t]);
    }
  }
}

template <Format kFormat>
BLOCKSCALE_HOST_DEVICE void restore_steps(const Folding& folding, const std::byte* band, int64_t row, Share share,
                                          uint8_t* codes, uint8_t* scales) {
  for (int64_t step = share.first; step < folding.shape.k / 16; step += share.step) {
    const int64_t block = step * 16 / block_size(kFormat);
    if (step * 16 % block_size(kFormat) == 0)
      scales[block] = folding.source(read_at<uint8_t>(band + scale_offset<kFormat>(row, block)));
    uint8_t* const own = codes + code_bytes(kFormat, 16 * step);
    for (int t = 0; t < 4; ++t) {
      const auto word = read_at<uint32_t>(band + step_word_offset(kFormat, row, step, t));
      if constexpr (!is_fp4(kFormat)) {
        restore_fp8_word(word, t, own);
      } else if (folding.shape.dtype == DType::kBf16) {
        restore_fp4_word<DType::kBf16>(word, t, row % 2 != 0, own);
      } else {
        restore_fp4_word<DType::kF16>(word, t, row % 2 != 0, own);
      }
    }
  }
}

// The kernel's own steps, with its rounding to 16 bits.
template <Format kFormat, DType kType>
float decode_weight(const std::byte* chunk, int row, int k) {
  const auto word_at = [&](int offset) { return read_at<uint32_t>(chunk + offset); };
  const auto half_of = [](uint32_t pair, int half) {
    const auto bits = static_cast<uint16_t>(pair >> 16 * half);
    return load_float(&bits, kType, 0);
  };
  const int block = k / block_size(kFormat);
  const int at = codes_offset(row / 2, k % 8 / 2) + k / 16 * 4;
  const auto elements = spread_step<kFormat, kType>(word_at(at), word_at(at + (planes(kFormat) - 1) * kPlaneBytes));
  const uint32_t scales =
      spread_scales<kFormat, kType>(word_at(scales_offset(kFormat, row / 2) + block / 2 * 4), block % 2);
  uint16_t rounded = 0;
  store_float(&rounded, kType, 0, half_of(elements[k % 16 / 8 * 2 + row % 2], k % 2) * half_of(scales, row % 2));
  return half_of(rounded, 0);
}

struct BandRules {
  static constexpr OddRowOffsets offsets(const GroupShape& shape) { return odd_row_offsets(shape); }
  static int64_t group_bytes(const GroupShape& shape) { return offsets(shape).trailer; }

  BLOCKSCALE_HOST_DEVICE static Survey survey_row(const GroupShape& shape, const GroupSource& source, int64_t row,
                                                  Share share) {
    if (shape.format == Format::kNvfp4) {
      const uint8_t* const scales = source.scales(row);
      uint8_t largest = 0;
      for (int64_t block = share.first; block < shape.k / 16; block += share.step)
        largest = std::max(largest, scales[block]);
      return {.unfit = largest > e4m3().max_code ? 1U : 0U};  // NaN, or negative.
    }
    Survey survey = survey_mx_row(shape, source, row, share);
    for (int64_t block = share.first; !is_fp4(shape.format) && block < shape.k / 32; block += share.step) {
      if (!holds_only_numbers(source.codes(row) + 32 * block, element_of(shape.format))) survey.unfit = 1;
    }
    return survey;
  }

  // `tops` are the largest MX scales that the even and the odd rows fold, or 0 where they have none.
  static WholeHeader header_for(const GroupShape& shape, const GroupSource& source, std::array<int, 2> tops) {
    WholeHeader header{};
    for (const int parity : {0, 1}) {
      const int top = tops[parity] != 0 ? tops[parity] : 127;
      const int exponent = shape.format == Format::kNvfp4 ? kNvfp4Exponent : top - 127 - mx_gain(shape);
      header.multipliers[parity] = source.global_scale(parity).multiplier();
      header.rounded.exponents[parity] = exponent;
      header.rounded.multipliers[parity] = static_cast<float>(std::ldexp(header.multipliers[parity], exponent));
    }
    return header;
  }

  static constexpr bool holds(const GroupShape& shape, const Header& header, int64_t parity, const Survey& survey) {
    const float multiplier = header.multipliers[parity];
    const bool is_normal = is_finite(multiplier) && magnitude_bits(multiplier) >= 1 << 23;
    return is_normal && Folding{shape, header.exponents[parity]}.holds(survey);
  }

  static std::optional<WholeHeader> decide(const GroupShape& shape, const GroupSource& source, const Surveys& surveys) {
    const WholeHeader header =
        header_for(shape, source, {static_cast<int>(surveys[0].largest), static_cast<int>(surveys[1].largest)});
    const bool holds_all = holds(shape, header.rounded, 0, surveys[0]) && holds(shape, header.rounded, 1, surveys[1]);
    return holds_all ? std::optional(header) : std::nullopt;
  }

  // The window reaches only so far above a typical row, so that a huge scale cannot push every other out of it.
  static std::optional<WholeHeader> decide_for_most(const GroupShape& shape, const GroupSource& source,
                                                    const Surveys& surveys) {
    const auto top_of = [&](const Survey& survey) {
      std::array samples = survey.samples;
      std::ranges::sort(samples);
      const int reach = std::min(mx_depth(shape, 0) / 3, 8);
      return static_cast<int>(samples[1] != 0 ? std::min(survey.largest, samples[1] + reach) : survey.largest);
    };
    return header_for(shape, source, {top_of(surveys[0]), top_of(surveys[1])});
  }

  BLOCKSCALE_HOST_DEVICE static bool folds(const GroupShape& shape, const GroupSource& source,
                                           const WholeHeader& header, int64_t row) {
    return holds(shape, header.rounded, row % 2, survey_row(shape, source, row, {}));
  }

  BLOCKSCALE_HOST_DEVICE static void pack_terms(const GroupShape& shape, const GroupSource& source,
                                                const WholeHeader& header, int64_t pair, std::byte* group) {
    if (pair == 0) write_at(group, header);
    write_biases(shape, source, pair, group + kHeaderBytes);
  }

  BLOCKSCALE_HOST_DEVICE static void pack_pair(const GroupShape& shape, const GroupSource& source,
                                               const WholeHeader& header, int64_t pair, Share share, std::byte* group) {
    if (share.first == 0) pack_terms(shape, source, header, pair, group);
    with_format(shape.format, [&](auto format) {
      pack_rows<format()>(shape, source, header.rounded, 2 * pair, share,
                          group + band_offset(shape, 2 * pair / kBandRows));
    });
  }

  BLOCKSCALE_HOST_DEVICE static RowTerms restore_row(const GroupShape& shape, const std::byte* group, int64_t row,
                                                     Share share, uint8_t* codes, uint8_t* scales) {
    const auto header = read_at<WholeHeader>(group);
    const Folding folding{shape, header.rounded.exponents[row % 2]};
    with_format(shape.format, [&](auto format) {
      restore_steps<format()>(folding, group + band_offset(shape, row / kBandRows), row, share, codes, scales);
    });
    return {header.multipliers[row % 2], read_bias(shape, row, group + kHeaderBytes)};
  }

  static double unpack(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
    const std::byte* chunk = group + band_offset(shape, row / kBandRows) + col / kChunkK * chunk_bytes(shape.format);
    const auto decode_at = with_format(shape.format, [&](auto format) {
      return shape.dtype == DType::kBf16 ? decode_weight<format(), DType::kBf16> : decode_weight<format(), DType::kF16>;
    });
    const double weight = decode_at(chunk, static_cast<int>(row % kBandRows), static_cast<int>(col % kChunkK));
    return std::ldexp(weight, read_at<Header>(group).exponents[row % 2]);
  }
};

}  // namespace

const Packing kPackingWithOddRows = packing_with_odd_rows<BandRules>("gpu_bands_with_odd_rows");
const Packing kPacking = packing_by<BandRules>("gpu_bands", kPackingWithOddRows);

}  // namespace blockscale::cuda::bands
