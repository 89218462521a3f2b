// Packs NVFP4 for 8-bit tensor cores. Nothing is rounded here, so the weights unpack to the checkpoint's own.
#include <cmath>

#include "kernels/cuda/weights/packer.h"
#include "kernels/cuda/weights/rounded_layout.h"

namespace blockscale::cuda::rounded {
namespace {

constexpr int kBlock = block_size(Format::kNvfp4);
constexpr int kBlockBytes = kBlock / 2;
constexpr int kChunkBlocks = kChunkK / kBlock;

// Offsets into a group.
struct BlockPlace {
  constexpr BlockPlace(const GroupShape& shape, int64_t row_of_group, int64_t block_of_row)
      : chunk(first_band_offset(shape.rows, shape.has_bias) +
              row_of_group / kBandRows * band_bytes(Format::kNvfp4, shape.k) +
              block_of_row / kChunkBlocks * kChunkBytes),
        row(static_cast<int>(row_of_group % kBandRows)),
        t(static_cast<int>(block_of_row % kChunkBlocks)) {}

  constexpr int64_t word(int step) const { return chunk + word_offset(row, step, t); }
  constexpr int64_t level() const { return chunk + scale_offset(row, t); }

  int64_t chunk;
  int row;
  int t;
};

constexpr uint32_t largest_code(const GroupShape& shape, const GroupSource& source, int64_t row) {
  const uint8_t* const scales = source.scales(row);
  uint8_t largest = 1;  // A row of zeros needs a unit too.
  for (int64_t block = 0; block < shape.k / kBlock; ++block) largest = std::max(largest, scales[block]);
  return largest;
}

BLOCKSCALE_HOST_DEVICE float largest_scale_of(const GroupShape& shape, const std::byte* group, int64_t row) {
  return read_at<float>(group + largest_scales_offset(shape.rows, shape.has_bias) + row * sizeof(float));
}

template <WeightRounding kRounding>
struct RoundedRules {
  using GlobalScales = std::array<double, 2>;

  // Hopper's MMAs take two chunks at a time, so a band with an odd count reads one of the next, or this spare one.
  static int64_t group_bytes(const GroupShape& shape) {
    return BlockPlace(shape, round_up(shape.rows, kBandRows), 0).chunk + ceil_div(shape.k, kChunkK) % 2 * kChunkBytes;
  }

  BLOCKSCALE_HOST_DEVICE static Survey survey_row(const GroupShape& shape, const GroupSource& source, int64_t row,
                                                  Share) {
    Survey survey;
    survey.note(largest_code(shape, source, row));
    return survey;
  }

  // No scale may be NaN or negative, and every row's multiplier must be normal.
  static std::optional<GlobalScales> decide(const GroupShape&, const GroupSource& source, const Surveys& surveys) {
    const GlobalScales globals{source.global_scale(0).multiplier(), source.global_scale(1).multiplier()};
    for (const int parity : {0, 1}) {
      if (surveys[parity].is_empty()) continue;
      for (const uint32_t code : {surveys[parity].least(), surveys[parity].largest}) {
        const double multiplier = globals[parity] * rounding_unit(kRounding, decode(code, e4m3()));
        if (code > e4m3().max_code || !std::isnormal(static_cast<float>(multiplier))) return std::nullopt;
      }
    }
    return globals;
  }

  BLOCKSCALE_HOST_DEVICE static void pack_row(const GroupShape& shape, const GroupSource& source, double global,
                                              int64_t row, Share share, std::byte* group) {
    const float largest = decode(largest_code(shape, source, row), e4m3());
    if (share.first == 0) {
      write_at(group + row_scales_offset(shape.rows, shape.has_bias) + row * sizeof(float),
               static_cast<float>(global * rounding_unit(kRounding, largest)));
      write_at(group + largest_scales_offset(shape.rows, shape.has_bias) + row * sizeof(float), largest);
    }
    for (int64_t block = share.first; block < shape.k / kBlock; block += share.step) {
      const uint8_t scale = source.scales(row)[block];
      if (scale == 0) continue;  // It is stored as zero codes.
      const BlockPlace place(shape, row, block);
      group[place.level()] = static_cast<std::byte>(level_of(decode(scale, e4m3()), largest));
      for (int step = 0; step < 2; ++step) {
        uint32_t word = 0;
        for (int value = 0; value < 8; ++value) {
          const uint32_t code = code_at(source.codes(row) + block * kBlockBytes, 8 * step + value, Format::kNvfp4);
          word |= placed(code, value);
        }
        write_at(group + place.word(step), word);
      }
    }
  }

  BLOCKSCALE_HOST_DEVICE static void pack_pair(const GroupShape& shape, const GroupSource& source,
                                               const GlobalScales& globals, int64_t pair, Share share,
                                               std::byte* group) {
    if (share.first == 0) {
      if (pair == 0) {
        write_at(group, Header{.multipliers = {1, 1}});
        write_at(group + sizeof(Header), globals);
      }
      write_biases(shape, source, pair, group + kHeaderBytes);
    }
    for (int64_t row = 2 * pair; row < std::min(2 * pair + 2, shape.rows); ++row)
      pack_row(shape, source, globals[row % 2], row, share, group);
  }

  BLOCKSCALE_HOST_DEVICE static RowTerms restore_row(const GroupShape& shape, const std::byte* group, int64_t row,
                                                     Share share, uint8_t* codes, uint8_t* scales) {
    const float largest = largest_scale_of(shape, group, row);
    for (int64_t block = share.first; block < shape.k / kBlock; block += share.step) {
      const BlockPlace place(shape, row, block);
      scales[block] = static_cast<uint8_t>(encode(scale_at(read_at<uint8_t>(group + place.level()), largest), e4m3()));
      for (int step = 0; step < 2; ++step) {
        const auto word = read_at<uint32_t>(group + place.word(step));
        for (int value = 0; value < 8; value += 2)
          codes[block * kBlockBytes + 4 * step + value / 2] =
              static_cast<uint8_t>(code_in(word, value) | code_in(word, value + 1) << 4);
      }
    }
    return {read_at<GlobalScales>(group + sizeof(Header))[row % 2], read_bias(shape, row, group + kHeaderBytes)};
  }

  // The kernels' own steps.
  static double unpack(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
    const BlockPlace place(shape, row, col / kBlock);
    const float largest = largest_scale_of(shape, group, row);
    const auto k = static_cast<int>(col % kBlock);
    const auto word = read_at<uint32_t>(group + place.word(k / 8));
    const auto level = read_at<uint8_t>(group + place.level());
    constexpr bool kE4m3 = kRounding == WeightRounding::kE4m3;
    const auto words = kE4m3 ? decode_e4m3(word, e4m3_magnitudes(level))
                             : decode_int8(word, int8_magnitudes(level, level_factor(largest)));
    const auto byte = static_cast<uint8_t>(words[k % 8 / 4] >> k % 4 * 8);
    const float units = kE4m3 ? decode(byte, e4m3()) : static_cast<float>(static_cast<int8_t>(byte));
    return units * rounding_unit(kRounding, largest);
  }
};

template <WeightRounding kRounding>
constexpr Packing packing_named(std::string_view name) {
  Packing packing = packing_by<RoundedRules<kRounding>>(name);
  packing.rounding = kRounding;
  return packing;
}

}  // namespace

const Packing kE4m3Packing = packing_named<WeightRounding::kE4m3>("gpu_e4m3_blocks");
const Packing kInt8Packing = packing_named<WeightRounding::kInt8>("gpu_int8_blocks");

}  // namespace blockscale::cuda::rounded
