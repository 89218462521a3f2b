#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

#include "base/parallel.h"
#include "kernels/sm90/fp8_layout.h"

namespace blockscale::sm90::fp8 {
namespace {

constexpr int kBlock = block_size(Format::kMxfp4);
constexpr int kBlockBytes = kBlock / 2;
constexpr int kChunkBlocks = kChunkK / kBlock;

template <class T>
T read(const std::byte* from) {
  T value{};
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// The largest scale byte of the row's nonzero blocks. Nothing if the row does not fold.
std::optional<int> largest_scale(const GroupShape& shape, const GroupSource& source, int64_t row) {
  const uint8_t* const scales = source.scales(row);
  int smallest = 255;
  int largest = -1;
  for (int64_t block = 0; block < shape.k / kBlock; ++block) {
    const int byte = scales[block];
    if (byte >= smallest && byte <= largest) continue;
    if (byte == kE8m0Nan) return std::nullopt;
    const uint8_t* const codes = source.codes(row) + block * kBlockBytes;
    if (std::all_of(codes, codes + kBlockBytes, [](uint8_t pair) { return (pair & 0x77) == 0; })) continue;
    smallest = std::min(smallest, byte);
    largest = std::max(largest, byte);
  }
  if (largest < 0) return 127;
  const bool normal_multiplier = largest > kGain;
  return largest - smallest <= kDepth && normal_multiplier ? std::optional(largest) : std::nullopt;
}

// Offsets into a group.
struct BlockPlace {
  BlockPlace(const GroupShape& shape, int64_t row_of_group, int64_t block_of_row)
      : chunk(first_band_offset(shape.rows, shape.has_bias) +
              row_of_group / kBandRows * band_bytes(shape.format, shape.k) + block_of_row / kChunkBlocks * kChunkBytes),
        row(static_cast<int>(row_of_group % kBandRows)),
        block(static_cast<int>(block_of_row % kChunkBlocks)) {}

  int64_t word(int t) const { return chunk + word_offset(row, block, t); }
  int64_t scale() const { return chunk + scales_offset(Format::kMxfp4, row / 2) + scale_byte_index(row, block); }

  int64_t chunk;
  int row;
  int block;
};

// By the place of a checkpoint byte among a word's four, and by its value: its two codes at their places.
constexpr auto kPlacement = [] {
  std::array<std::array<uint32_t, 256>, 4> table{};
  for (int value = 0; value < 8; ++value) {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      const uint32_t code = byte >> value % 2 * 4;
      table[value / 2][byte] |= (code & 7) << 4 * value | (code >> 3 & 1) << sign_bit(value);
    }
  }
  return table;
}();

void pack_row(const GroupShape& shape, const GroupSource& source, int64_t row, std::byte* group) {
  const int largest = largest_scale(shape, source, row).value();
  write(group + row * sizeof(float), decode_e8m0(largest - kGain));
  if (shape.has_bias) write(group + biases_offset(shape.rows) + row * sizeof(float), source.bias(row));
  const uint8_t* const scales = source.scales(row);
  const uint8_t* codes = source.codes(row);
  for (int64_t block = 0; block < shape.k / kBlock; ++block, codes += kBlockBytes) {
    const BlockPlace place(shape, row, block);
    group[place.scale()] = static_cast<std::byte>(std::clamp(scales[block] - largest + kDepth, 0, kDepth));
    for (int t = 0; t < 4; ++t) {
      uint32_t word = 0;
      for (int byte = 0; byte < 4; ++byte) word |= kPlacement[byte][codes[word_k(t, 2 * byte) / 2]];
      write(group + place.word(t), word);
    }
  }
}

int64_t group_bytes(const GroupShape& shape) {
  return BlockPlace(shape, round_up(shape.rows, kBandRows), 0).chunk + ceil_div(shape.k, kChunkK) % 2 * kChunkBytes;
}

bool holds_exactly(const GroupShape& shape, const GroupSource& source) {
  for (int64_t row = 0; row < shape.rows; ++row) {
    if (!largest_scale(shape, source, row)) return false;
  }
  return true;
}

void pack(const GroupShape& shape, const GroupSource& source, std::byte* group) {
  std::memset(group, 0, group_bytes(shape));
  parallel_for(ceil_div(shape.rows, kBandRows), [&](int64_t band, int) {
    for (int64_t row = band * kBandRows; row < std::min((band + 1) * kBandRows, shape.rows); ++row)
      pack_row(shape, source, row, group);
  });
}

// The kernel's own steps.
double unpack(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
  const BlockPlace place(shape, row, col / kBlock);
  const auto k = static_cast<int>(col % kBlock);
  const auto words = decode_word(read<uint32_t>(group + place.word(k % 16 / 4)), read<uint8_t>(group + place.scale()));
  return double{decode(words[k / 16] >> k % 4 * 8 & 0xFF, e4m3())} * read<float>(group + row * sizeof(float));
}

RowTerms restore_row(const GroupShape& shape, const std::byte* group, int64_t row, uint8_t* codes, uint8_t* scales) {
  const int largest = (magnitude_bits(read<float>(group + row * sizeof(float))) >> 23) + kGain;
  for (int64_t block = 0; block < shape.k / kBlock; ++block, codes += kBlockBytes) {
    const BlockPlace place(shape, row, block);
    scales[block] = static_cast<uint8_t>(std::max(read<uint8_t>(group + place.scale()) + largest - kDepth, 0));
    for (int t = 0; t < 4; ++t) {
      const auto word = read<uint32_t>(group + place.word(t));
      const auto code = [&](int value) { return (word >> 4 * value & 7) | (word >> sign_bit(value) & 1) << 3; };
      for (int value = 0; value < 8; value += 2)
        codes[word_k(t, value) / 2] = static_cast<uint8_t>(code(value) | code(value + 1) << 4);
    }
  }
  return {.bias = shape.has_bias ? read<float>(group + biases_offset(shape.rows) + row * sizeof(float)) : 0};
}

}  // namespace

const Packing kPacking{"hopper_fp8_bands", group_bytes, holds_exactly, pack, unpack, restore_row};

}  // namespace blockscale::sm90::fp8
