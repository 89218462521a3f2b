// Packs FP8 weights with float scales into bands. A group's even rows, and its odd rows, have either a scale for each
// row or one for each tile. The other kind is then 1.
#include "kernels/cuda/weights/band_layout.h"
#include "kernels/cuda/weights/packer.h"

namespace blockscale::cuda::bands {
namespace {

constexpr Format kFormat = Format::kFp8;
constexpr int kBlock = block_size(kFormat);
constexpr int kChunkBlocks = kChunkK / kBlock;
constexpr int kTileRows = kBandRows / 2;

struct Scaling {
  bool by_row = false;
  float stand_in = 1;  // A kernel divides by each tile's scale, so one of 0 is stored as this, over zero codes.
};

BLOCKSCALE_HOST_DEVICE float scale_at(const GroupSource& source, int64_t row, int64_t block) {
  return scale_in_row(Format::kFp8, source.scales(row), block);
}

constexpr int64_t band_offset(const GroupShape& shape, int64_t band) {
  return bands_offset(kFormat, shape.rows, shape.has_bias) + band * band_bytes(kFormat, shape.k);
}

constexpr int64_t row_scale_offset(const GroupShape& shape, int64_t row) {
  return row_scales_offset(shape.rows, shape.has_bias) + row * int64_t{sizeof(float)};
}

// Within the row's band.
constexpr int64_t tile_scale_offset(int64_t row, int64_t block) {
  return block / kChunkBlocks * chunk_bytes(kFormat) +
         tile_scales_offset(static_cast<int>(row % kBandRows / 2), static_cast<int>(block % kChunkBlocks)) +
         row % 2 * int64_t{sizeof(float)};
}

// Rows past the matrix have a scale of 1. A block past it repeats the last one's, which spares the kernel a rescaling.
BLOCKSCALE_HOST_DEVICE void pack_row(const GroupShape& shape, const GroupSource& source, const Scaling& scaling,
                                     int64_t row, Share share, std::byte* band) {
  const int64_t blocks = shape.k / kBlock;
  for (int64_t block = share.first; block < round_up(blocks, kChunkBlocks); block += share.step) {
    const float scale = !scaling.by_row && row < shape.rows ? scale_at(source, row, std::min(block, blocks - 1)) : 1;
    if (row % kTileRows < 2) write_at(band + tile_scale_offset(row, block), scale != 0 ? scale : scaling.stand_in);
    if (row >= shape.rows || block >= blocks || scale == 0) continue;
    for (int64_t step = 2 * block; step < 2 * block + 2; ++step) {
      for (int t = 0; t < 4; ++t)
        write_at(band + step_word_offset(kFormat, row, step, t), fp8_word(source.codes(row) + 16 * step, t));
    }
  }
}

// One of the two factors is 1.
BLOCKSCALE_HOST_DEVICE float stored_scale(const GroupShape& shape, const std::byte* group, int64_t row, int64_t block) {
  return read_at<float>(group + row_scale_offset(shape, row)) *
         read_at<float>(group + band_offset(shape, row / kBandRows) + tile_scale_offset(row, block));
}

// The kernel's own steps.
template <DType kType>
float decode_element(const std::byte* band, int64_t row, int64_t k) {
  const auto word_of = [&](int64_t own) {
    return read_at<uint32_t>(band + step_word_offset(kFormat, own, k / 16, static_cast<int>(k % 8 / 2)));
  };
  const uint32_t pair = spread_step<kFormat, kType>(word_of(row & ~1), word_of(row | 1))[k % 16 / 8 * 2 + row % 2];
  const std::array halves{static_cast<uint16_t>(pair >> 16 * (k % 2)), static_cast<uint16_t>(fp8_gain(kType))};
  return load_float(halves.data(), kType, 0) * load_float(halves.data(), kType, 1);
}

struct FloatScaleRules {
  using Scalings = std::array<Scaling, 2>;

  static int64_t group_bytes(const GroupShape& shape) {
    return round_up(band_offset(shape, ceil_div(shape.rows, kBandRows)), 128);
  }

  BLOCKSCALE_HOST_DEVICE static Survey survey_row(const GroupShape& shape, const GroupSource& source, int64_t row,
                                                  Share share) {
    Survey survey;
    for (int64_t block = share.first; block < shape.k / kBlock; block += share.step) {
      const float scale = scale_at(source, row, block);
      if (!holds_only_numbers(source.codes(row) + block * kBlock, e4m3())) survey.unfit = 1;
      if (scale != scale_at(source, row, 0)) survey.varies_in_row = 1;
      if (scale != scale_at(source, row / kTileRows * kTileRows + row % 2, block)) survey.varies_in_tile = 1;
      if (scale != 0) survey.note(float_bits(scale));
    }
    return survey;
  }

  // Accumulators are kept in units of the current tile's scale, and so must have room for the ratio of any two.
  static std::optional<Scalings> decide(const GroupShape&, const GroupSource&, const Surveys& surveys) {
    Scalings scalings;
    for (const int parity : {0, 1}) {
      const Survey& survey = surveys[parity];
      const float least = float_from_bits(survey.least());
      const float largest = float_from_bits(survey.largest);
      const bool by_row = survey.varies_in_row == 0;
      const bool by_tile =
          survey.varies_in_tile == 0 && least >= 0x1p-100F && largest <= 0x1p100F && largest <= least * 0x1p60F;
      if (survey.unfit != 0 || !(by_row || by_tile)) return std::nullopt;
      scalings[parity] = {by_row, largest};
    }
    return scalings;
  }

  BLOCKSCALE_HOST_DEVICE static void pack_pair(const GroupShape& shape, const GroupSource& source,
                                               const Scalings& scalings, int64_t pair, Share share, std::byte* group) {
    if (share.first == 0) {
      if (pair == 0) write_at(group, Header{.multipliers = {1, 1}});
      write_biases(shape, source, pair, group + kHeaderBytes);
    }
    std::byte* const band = group + band_offset(shape, 2 * pair / kBandRows);
    // The last pair also writes the scales of the tile that pads its band.
    const int64_t end = 2 * pair + 2 < shape.rows ? 2 * pair + 2 : round_up(shape.rows, kBandRows);
    for (int64_t row = 2 * pair; row < end; ++row) {
      if (row < shape.rows && share.first == 0)
        write_at(group + row_scale_offset(shape, row), scalings[row % 2].by_row ? scale_at(source, row, 0) : 1);
      pack_row(shape, source, scalings[row % 2], row, share, band);
    }
  }

  BLOCKSCALE_HOST_DEVICE static RowTerms restore_row(const GroupShape& shape, const std::byte* group, int64_t row,
                                                     Share share, uint8_t* codes, uint8_t* scales) {
    const std::byte* const band = group + band_offset(shape, row / kBandRows);
    for (int64_t step = share.first; step < shape.k / 16; step += share.step) {
      for (int t = 0; t < 4; ++t)
        restore_fp8_word(read_at<uint32_t>(band + step_word_offset(kFormat, row, step, t)), t, codes + 16 * step);
      if (step % 2 != 0) continue;
      const float scale = stored_scale(shape, group, row, step / 2);
      memcpy(scales + step / 2 * sizeof scale, &scale, sizeof scale);
    }
    return {.bias = read_bias(shape, row, group + kHeaderBytes)};
  }

  static double unpack(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
    const auto decode_at = shape.dtype == DType::kBf16 ? decode_element<DType::kBf16> : decode_element<DType::kF16>;
    const double element = decode_at(group + band_offset(shape, row / kBandRows), row, col);
    return element * stored_scale(shape, group, row, col / kBlock);
  }
};

}  // namespace

const Packing kFloatScalePacking = packing_by<FloatScaleRules>("gpu_float_scale_bands");

}  // namespace blockscale::cuda::bands
