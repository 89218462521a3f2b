// Packs FP8 weights with float scales into bands. A group's even rows, and its odd rows, have either a scale for each
// row or one for each tile. The other kind is then 1.
#include <algorithm>
#include <cstring>
#include <limits>
#include <optional>

#include "base/parallel.h"
#include "kernels/cuda/weights/band_layout.h"

namespace blockscale::cuda::bands {
namespace {

constexpr Format kFormat = Format::kFp8;
constexpr int kBlock = block_size(kFormat);
constexpr int kTileRows = kBandRows / 2;

struct Scaling {
  bool by_row = false;
  float stand_in = 1;  // A kernel divides by each tile's scale, so one of 0 is stored as this, over zero codes.
};

float scale_at(const GroupSource& source, int64_t row, int64_t block) {
  return scale_in_row(kFormat, source.scales(row), block);
}

// Accumulators are kept in units of the current tile's scale, and so must have room for the ratio of any two.
std::optional<Scaling> tile_scaling(const GroupShape& shape, const GroupSource& source, int parity) {
  float least = std::numeric_limits<float>::max();
  float largest = 0;
  for (int64_t row = parity; row < shape.rows; row += 2) {
    const int64_t first = row / kTileRows * kTileRows + parity;
    for (int64_t block = 0; block < shape.k / kBlock; ++block) {
      const float scale = scale_at(source, row, block);
      if (scale != scale_at(source, first, block)) return std::nullopt;
      if (scale != 0) least = std::min(least, scale);
      largest = std::max(largest, scale);
    }
  }
  if (least < 0x1p-100F || largest > 0x1p100F || largest > least * 0x1p60F) return std::nullopt;
  return Scaling{.stand_in = largest};
}

std::optional<Scaling> scaling_of(const GroupShape& shape, const GroupSource& source, int parity) {
  bool by_row = true;
  for (int64_t row = parity; row < shape.rows; row += 2) {
    if (holds_fp8_nan(source.codes(row), shape.k)) return std::nullopt;
    for (int64_t block = 1; by_row && block < shape.k / kBlock; ++block)
      by_row = scale_at(source, row, block) == scale_at(source, row, 0);
  }
  return by_row ? Scaling{.by_row = true} : tile_scaling(shape, source, parity);
}

int64_t band_offset(const GroupShape& shape, int64_t band) {
  return bands_offset(kFormat, shape.rows, shape.has_bias) + band * band_bytes(kFormat, shape.k);
}

int64_t group_bytes(const GroupShape& shape) {
  return round_up(band_offset(shape, ceil_div(shape.rows, kBandRows)), 128);
}

bool holds_exactly(const GroupShape& shape, const GroupSource& source) {
  return scaling_of(shape, source, 0) && scaling_of(shape, source, 1);
}

void put_float(std::byte* to, float value) { std::memcpy(to, &value, sizeof value); }

float get_float(const std::byte* from) {
  float value = 0;
  std::memcpy(&value, from, sizeof value);
  return value;
}

constexpr int64_t tile_scale_offset(int64_t row, int block) {
  return tile_scales_offset(static_cast<int>(row % kBandRows / 2), block) + row % 2 * int64_t{sizeof(float)};
}

// Rows past the matrix are zeros. A block past it repeats the last one's scale, which spares the kernel a rescaling.
void pack_row(const GroupShape& shape, const GroupSource& source, const Scaling& scaling, int64_t row, int64_t first_k,
              std::byte* chunk) {
  std::array<uint8_t, kChunkK> codes{};
  for (int block = 0; block < kChunkK / kBlock; ++block) {
    const int64_t k = first_k + int64_t{block} * kBlock;
    const bool by_tile = !scaling.by_row && row < shape.rows;
    const float scale = by_tile ? scale_at(source, row, std::min(k, shape.k - kBlock) / kBlock) : 1;
    if (row < shape.rows && k < shape.k && scale != 0)
      std::copy_n(source.codes(row) + k, kBlock, codes.begin() + int64_t{block} * kBlock);
    if (row % kTileRows < 2) put_float(chunk + tile_scale_offset(row, block), scale != 0 ? scale : scaling.stand_in);
  }
  for_each_fp8_code(static_cast<int>(row % kBandRows / 2), static_cast<int>(row % 2),
                    [&](int at, int code) { chunk[at] = std::byte{codes[code]}; });
}

void pack(const GroupShape& shape, const GroupSource& source, std::byte* group) {
  const std::array scalings{scaling_of(shape, source, 0).value(), scaling_of(shape, source, 1).value()};
  const int64_t bands = ceil_div(shape.rows, kBandRows);
  std::fill(group, group + band_offset(shape, 0), std::byte{});
  std::fill(group + band_offset(shape, bands), group + group_bytes(shape), std::byte{});
  const Header header{.multipliers = {1, 1}};
  std::memcpy(group, &header, sizeof header);
  for (int64_t row = 0; row < shape.rows; ++row) {
    if (shape.has_bias) put_float(group + kHeaderBytes + row * sizeof(float), source.bias(row));
    put_float(group + row_scales_offset(shape.rows, shape.has_bias) + row * sizeof(float),
              scalings[row % 2].by_row ? scale_at(source, row, 0) : 1);
  }
  parallel_for(bands, [&](int64_t band, int) {
    std::byte* chunk = group + band_offset(shape, band);
    for (int64_t k = 0; k < shape.k; k += kChunkK, chunk += chunk_bytes(kFormat)) {
      for (int64_t row = band * kBandRows; row < (band + 1) * kBandRows; ++row)
        pack_row(shape, source, scalings[row % 2], row, k, chunk);
    }
  });
}

const std::byte* chunk_at(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
  return group + band_offset(shape, row / kBandRows) + col / kChunkK * chunk_bytes(kFormat);
}

// One of the two factors is 1.
float stored_scale(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
  const auto block = static_cast<int>(col % kChunkK / kBlock);
  return get_float(group + row_scales_offset(shape.rows, shape.has_bias) + row * sizeof(float)) *
         get_float(chunk_at(shape, group, row, col) + tile_scale_offset(row, block));
}

// The kernel's own steps.
template <DType kType>
float decode_element(const std::byte* chunk, int row, int k) {
  std::array<uint32_t, 2> words{};
  for (int plane = 0; plane < 2; ++plane) {
    const int at = plane * kPlaneBytes + codes_offset(row / 2, k % 8 / 2) + k / 16 * 4;
    std::memcpy(&words[plane], chunk + at, sizeof(uint32_t));
  }
  const uint32_t pair = spread_step<kFormat, kType>(words[0], words[1])[k % 16 / 8 * 2 + row % 2];
  const std::array halves{static_cast<uint16_t>(pair >> 16 * (k % 2)), static_cast<uint16_t>(fp8_gain(kType))};
  return load_float(halves.data(), kType, 0) * load_float(halves.data(), kType, 1);
}

double unpack(const GroupShape& shape, const std::byte* group, int64_t row, int64_t col) {
  const auto decode_at = shape.dtype == DType::kBf16 ? decode_element<DType::kBf16> : decode_element<DType::kF16>;
  const double element =
      decode_at(chunk_at(shape, group, row, col), static_cast<int>(row % kBandRows), static_cast<int>(col % kChunkK));
  return element * stored_scale(shape, group, row, col);
}

RowTerms restore_row(const GroupShape& shape, const std::byte* group, int64_t row, uint8_t* codes, uint8_t* scales) {
  for (int64_t k = 0; k < shape.k; k += kChunkK) {
    const std::byte* const chunk = chunk_at(shape, group, row, k);
    for_each_fp8_code(static_cast<int>(row % kBandRows / 2), static_cast<int>(row % 2), [&](int at, int code) {
      if (k + code < shape.k) codes[k + code] = static_cast<uint8_t>(chunk[at]);
    });
  }
  for (int64_t block = 0; block < shape.k / kBlock; ++block) {
    put_float(reinterpret_cast<std::byte*>(scales) + block * sizeof(float),
              stored_scale(shape, group, row, block * kBlock));
  }
  return {.bias = shape.has_bias ? get_float(group + kHeaderBytes + row * sizeof(float)) : 0};
}

}  // namespace

const Packing kFloatScalePacking{"gpu_float_scale_bands", group_bytes, holds_exactly, pack, unpack, restore_row};

}  // namespace blockscale::cuda::bands
