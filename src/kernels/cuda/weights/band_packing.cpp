// Packs weights into bands. A kernel folds each block's scale into its elements with one 16-bit multiplication, so
// scales are stored relative to a power of two that the epilogue gives back. Weights that this cannot hold are refused.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

#include "base/parallel.h"
#include "kernels/cuda/weights/band_layout.h"

namespace blockscale::cuda::bands {
namespace {

// How the scales of a group's even or odd rows are stored.
struct Folding {
  std::array<uint8_t, 256> stored;  // By the checkpoint's byte.
  int exponent;                     // A decoded weight times 2^exponent is element times scale.
  float multiplier;
};

// NVFP4's scales become unsigned E5M3 with bias 20, all normal. Zero scales are stored as zero codes instead.
Folding nvfp4_folding() {
  Folding folding{.exponent = 9};
  for (uint32_t byte = 1; byte <= e4m3().max_code; ++byte) {
    folding.stored[byte] = static_cast<uint8_t>((float_bits(decode(byte, e4m3())) >> 20) - ((127 - 20) << 3));
  }
  return folding;
}

// How many binades below the largest an MX scale may lie. In FP16, the next would round the least element. BF16 has
// more, but their products with small activations would leave FP32's range.
constexpr int mx_depth(const GroupShape& shape) {
  if (shape.dtype == DType::kBf16) return 64;
  return is_fp4(shape.format) ? 24 : 22;
}

// Under the largest scale, a decoded weight is its element times 2 to this power.
constexpr int mx_gain(const GroupShape& shape) {
  return (is_fp4(shape.format) ? 0 : 6) + (shape.dtype == DType::kBf16 ? 0 : 1);
}

// The largest scale becomes 2^126 in BF16 and 2^15 in FP16. Only zero blocks lie outside the window.
Folding mx_folding(int largest, const GroupShape& shape) {
  Folding folding{.exponent = largest - 127 - mx_gain(shape)};
  for (int byte = 0; byte < 256; ++byte) {
    const int below = std::clamp(largest - byte, 0, mx_depth(shape));
    folding.stored[byte] = static_cast<uint8_t>(shape.dtype == DType::kBf16 ? 253 - below : (30 - below) << 3);
  }
  return folding;
}

bool is_zero_block(Format format, const uint8_t* codes) {
  const int magnitudes = is_fp4(format) ? 0x77 : 0x7F;
  return std::all_of(codes, codes + code_bytes(format, block_size(format)),
                     [&](uint8_t byte) { return (byte & magnitudes) == 0; });
}

std::optional<Folding> fold_scales(const GroupShape& shape, const GroupSource& source, int parity) {
  const int64_t blocks = shape.k / block_size(shape.format);
  if (shape.format == Format::kNvfp4) {
    uint8_t largest = 0;
    for (int64_t row = parity; row < shape.rows; row += 2) {
      const uint8_t* scales = source.scales(row);
      for (int64_t block = 0; block < blocks; ++block) largest = std::max(largest, scales[block]);
    }
    if (largest > e4m3().max_code) return std::nullopt;  // NaN, or negative.
    return nvfp4_folding();
  }
  int smallest = 255;
  int largest = -1;
  for (int64_t row = parity; row < shape.rows; row += 2) {
    const uint8_t* scales = source.scales(row);
    if (!is_fp4(shape.format) && holds_fp8_nan(source.codes(row), shape.k)) return std::nullopt;
    for (int64_t block = 0; block < blocks; ++block) {
      const int byte = scales[block];
      if (byte >= smallest && byte <= largest) continue;
      if (byte == kE8m0Nan) return std::nullopt;
      if (is_zero_block(shape.format, source.codes(row) + code_bytes(shape.format, block * block_size(shape.format))))
        continue;
      smallest = std::min(smallest, byte);
      largest = std::max(largest, byte);
    }
  }
  if (largest - smallest > mx_depth(shape)) return std::nullopt;
  return mx_folding(largest < 0 ? 127 : largest, shape);
}

std::optional<Folding> fold(const GroupShape& shape, const GroupSource& source, int parity) {
  std::optional<Folding> folding = fold_scales(shape, source, parity);
  if (!folding) return std::nullopt;
  folding->multiplier = static_cast<float>(std::ldexp(source.global_scale(parity).multiplier(), folding->exponent));
  return std::isnormal(folding->multiplier) ? folding : std::nullopt;
}

// By fragment register and checkpoint byte: that byte's two codes at their places in a code word.
using Placement = std::array<std::array<uint32_t, 256>, 4>;

constexpr Placement placement(DType type) {
  Placement table{};
  for (int reg = 0; reg < 4; ++reg) {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      for (int bit = 0; bit < 8; ++bit) {
        table[reg][byte] |= (byte >> bit & 1) << (bit / 4 * 16 + code_bits(type)[reg][3 - bit % 4]);
      }
    }
  }
  return table;
}

constexpr Placement kBf16Placement = placement(DType::kBf16);
constexpr Placement kF16Placement = placement(DType::kF16);

// The other way, by a code word's byte and its value: its part of the four registers' checkpoint bytes.
constexpr Placement displacement(DType type) {
  Placement table{};
  for (int reg = 0; reg < 4; ++reg) {
    for (int bit = 0; bit < 8; ++bit) {
      const int place = bit / 4 * 16 + code_bits(type)[reg][3 - bit % 4];
      for (uint32_t byte = 0; byte < 256; ++byte) table[place / 8][byte] |= (byte >> place % 8 & 1) << (8 * reg + bit);
    }
  }
  return table;
}

constexpr Placement kBf16Displacement = displacement(DType::kBf16);
constexpr Placement kF16Displacement = displacement(DType::kF16);

// The header's multipliers are rounded, so the source's own follow it. No kernel reads them.
using SourceMultipliers = std::array<double, 2>;
static_assert(sizeof(Header) + sizeof(SourceMultipliers) <= kHeaderBytes);

using RowCodes = std::array<uint8_t, kChunkK>;  // FP4 uses the first half.

// Writes one row's scales into its chunk and returns its codes. Whatever lies past the matrix is zeros.
RowCodes take_row(const GroupShape& shape, const GroupSource& source, const Folding& folding, int64_t row,
                  int64_t first_k, uint8_t* pair_scales) {
  RowCodes codes{};
  const int block_k = block_size(shape.format);
  const int64_t width = row < shape.rows ? std::min<int64_t>(kChunkK, shape.k - first_k) : 0;
  if (width > 0)
    std::memcpy(codes.data(), source.codes(row) + code_bytes(shape.format, first_k), code_bytes(shape.format, width));
  const uint8_t* scales = width > 0 ? source.scales(row) + first_k / block_k : nullptr;
  for (int block = 0, k = 0; k < kChunkK; ++block, k += block_k) {
    const uint8_t byte = k < width ? scales[block] : 0;
    if (shape.format == Format::kNvfp4 && byte == 0) std::fill_n(codes.begin() + k / 2, block_k / 2, 0);
    pair_scales[scale_byte_index(static_cast<int>(row % 2), block)] = folding.stored[byte];
  }
  return codes;
}

void pack_band(const GroupShape& shape, const GroupSource& source, const std::array<Folding, 2>& foldings,
               int64_t first_row, uint8_t* chunk) {
  const Placement& place = shape.dtype == DType::kBf16 ? kBf16Placement : kF16Placement;
  for (int64_t k = 0; k < shape.k; k += kChunkK, chunk += chunk_bytes(shape.format)) {
    for (int pair = 0; pair < kBandRows / 2; ++pair) {
      uint8_t* scales = chunk + scales_offset(shape.format, pair);
      const int64_t row = first_row + int64_t{2} * pair;
      const RowCodes even = take_row(shape, source, foldings[0], row, k, scales);
      const RowCodes odd = take_row(shape, source, foldings[1], row + 1, k, scales);
      if (!is_fp4(shape.format)) {
        for_each_fp8_code(pair, 0, [&](int at, int code) { chunk[at] = even[code]; });
        for_each_fp8_code(pair, 1, [&](int at, int code) { chunk[at] = odd[code]; });
        continue;
      }
      for (int t = 0; t < 4; ++t) {
        std::array<uint32_t, kChunkSteps> words{};
        for (int step = 0; step < kChunkSteps; ++step) {
          const int at = 8 * step + t;
          words[step] = place[0][even[at]] | place[1][odd[at]] | place[2][even[at + 4]] | place[3][odd[at + 4]];
        }
        std::memcpy(chunk + codes_offset(pair, t), words.data(), sizeof words);
      }
    }
  }
}

int64_t band_offset(const GroupShape& shape, int64_t band) {
  return bands_offset(shape.format, shape.rows, shape.has_bias) + band * band_bytes(shape.format, shape.k);
}

int64_t group_bytes(const GroupShape& shape) { return band_offset(shape, ceil_div(shape.rows, kBandRows)); }

bool holds_exactly(const GroupShape& shape, const GroupSource& source) {
  return fold(shape, source, 0) && fold(shape, source, 1);
}

void pack(const GroupShape& shape, const GroupSource& source, std::byte* group) {
  const std::array foldings{fold(shape, source, 0).value(), fold(shape, source, 1).value()};
  const Header header{{foldings[0].multiplier, foldings[1].multiplier}, {foldings[0].exponent, foldings[1].exponent}};
  std::memset(group, 0, band_offset(shape, 0));
  std::memcpy(group, &header, sizeof header);
  const SourceMultipliers multipliers{source.global_scale(0).multiplier(), source.global_scale(1).multiplier()};
  std::memcpy(group + sizeof header, &multipliers, sizeof multipliers);
  for (int64_t row = 0; shape.has_bias && row < shape.rows; ++row) {
    const float bias = source.bias(row);
    std::memcpy(group + kHeaderBytes + row * sizeof bias, &bias, sizeof bias);
  }
  parallel_for(ceil_div(shape.rows, kBandRows), [&](int64_t band, int) {
    pack_band(shape, source, foldings, band * kBandRows, reinterpret_cast<uint8_t*>(group + band_offset(shape, band)));
  });
}

// The kernel's own steps, with its rounding to 16 bits.
template <Format kFormat, DType kType>
float decode_weight(const std::byte* chunk, int row, int k) {
  const auto word_at = [&](int offset) {
    uint32_t word = 0;
    std::memcpy(&word, chunk + offset, sizeof word);
    return word;
  };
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

double unpack(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
  Header header{};
  std::memcpy(&header, group, sizeof header);
  const std::byte* chunk = group + band_offset(shape, row / kBandRows) + col / kChunkK * chunk_bytes(shape.format);
  const auto decode_at = with_format(shape.format, [&](auto format) {
    return shape.dtype == DType::kBf16 ? decode_weight<format(), DType::kBf16> : decode_weight<format(), DType::kF16>;
  });
  const double weight = decode_at(chunk, static_cast<int>(row % kBandRows), static_cast<int>(col % kChunkK));
  return std::ldexp(weight, header.exponents[row % 2]);
}

// Undoes Folding::stored.
uint8_t source_scale(const GroupShape& shape, int exponent, int stored) {
  if (shape.format == Format::kNvfp4) {
    static const std::array<uint8_t, 256> kSource = [] {
      const Folding folding = nvfp4_folding();
      std::array<uint8_t, 256> source{};
      for (uint32_t byte = 1; byte <= e4m3().max_code; ++byte) source[folding.stored[byte]] = byte;
      return source;
    }();
    return kSource[stored];
  }
  return exponent + 127 + mx_gain(shape) - (shape.dtype == DType::kBf16 ? 253 - stored : 30 - (stored >> 3));
}

RowCodes restore_codes(const GroupShape& shape, const uint8_t* chunk, int pair, int parity) {
  RowCodes codes{};
  if (!is_fp4(shape.format)) {
    for_each_fp8_code(pair, parity, [&](int at, int code) { codes[code] = chunk[at]; });
    return codes;
  }
  const Placement& displace = shape.dtype == DType::kBf16 ? kBf16Displacement : kF16Displacement;
  for (int t = 0; t < 4; ++t) {
    const uint8_t* word = chunk + codes_offset(pair, t);
    for (int step = 0; step < kChunkSteps; ++step, word += 4) {
      const uint32_t bytes = displace[0][word[0]] | displace[1][word[1]] | displace[2][word[2]] | displace[3][word[3]];
      codes[8 * step + t] = static_cast<uint8_t>(bytes >> 8 * parity);
      codes[8 * step + t + 4] = static_cast<uint8_t>(bytes >> 8 * (parity + 2));
    }
  }
  return codes;
}

RowTerms restore_row(const GroupShape& shape, const std::byte* group, int64_t row, uint8_t* codes, uint8_t* scales) {
  Header header{};
  std::memcpy(&header, group, sizeof header);
  const auto pair = static_cast<int>(row % kBandRows / 2);
  const auto parity = static_cast<int>(row % 2);
  const auto* chunk = reinterpret_cast<const uint8_t*>(group + band_offset(shape, row / kBandRows));
  for (int64_t k = 0; k < shape.k; k += kChunkK, chunk += chunk_bytes(shape.format)) {
    const int64_t width = std::min<int64_t>(kChunkK, shape.k - k);
    std::memcpy(codes + code_bytes(shape.format, k), restore_codes(shape, chunk, pair, parity).data(),
                code_bytes(shape.format, width));
    for (int block = 0; block < width / block_size(shape.format); ++block) {
      const uint8_t stored = chunk[scales_offset(shape.format, pair) + scale_byte_index(parity, block)];
      *scales++ = source_scale(shape, header.exponents[parity], stored);
    }
  }
  RowTerms terms;
  std::memcpy(&terms.multiplier, group + sizeof header + parity * sizeof(double), sizeof(double));
  if (shape.has_bias) std::memcpy(&terms.bias, group + kHeaderBytes + row * sizeof(float), sizeof(float));
  return terms;
}

}  // namespace

const Packing kPacking{"gpu_bands", group_bytes, holds_exactly, pack, unpack, restore_row};

}  // namespace blockscale::cuda::bands
