#include "support/seeded.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "formats/float_scales.h"

namespace blockscale::test {
namespace {

// Fills the codes with draws from a palette, two to a byte in FP4.
void fill_codes(Random& random, Numbers numbers, const ScaledMatrix& matrix) {
  const Format format = matrix.format;
  const Element element = element_of(format);
  std::array<uint8_t, 256> palette{};
  for (uint32_t index = 0; index < palette.size(); ++index) {
    const float value = numbers == Numbers::kExact ? decode(index % 16, e2m1()) : 3 * random.bell();
    palette[index] = static_cast<uint8_t>(is_fp4(format) ? index : encode(value, element));
  }
  auto* codes = const_cast<uint8_t*>(matrix.codes);
  for (int64_t at = 0; at < matrix.rows * matrix.codes_stride_bytes; at += 8) {
    uint64_t word = random.bits();
    for (int byte = 0; byte < 8; ++byte, word >>= 8) codes[at + byte] = palette[word & 0xFF];
  }
}

template <class Draw>
void fill_scales(const ScaledMatrix& matrix, Draw draw) {
  std::generate_n(const_cast<uint8_t*>(matrix.scales), matrix.rows * matrix.blocks(), draw);
}

// Float scales take turns at the kinds of tile that checkpoints have.
template <class Draw>
void fill_float_scales(Random& random, const ScaledMatrix& matrix, Draw draw) {
  const std::array tiles{ScaleTile{32, 32}, ScaleTile{128, 128}, ScaleTile{1, matrix.cols}, ScaleTile{32, 64}};
  const ScaleTile tile = tiles[random.between(0, 3)];
  std::vector<float> scales(matrix.blocks());
  for (int64_t row = 0; row < matrix.rows; ++row) {
    if (row % tile.rows == 0) repeat_for_blocks(tile, matrix.cols, [&](int64_t) { return draw(); }, scales.data());
    std::memcpy(const_cast<uint8_t*>(matrix.scales_at(row, 0)), scales.data(), matrix.row_scale_bytes());
  }
}

template <class Draw>
void fill_powers_of_two(Random& random, const ScaledMatrix& matrix, Draw exponent) {
  if (has_float_scales(matrix.format))
    return fill_float_scales(random, matrix, [&] { return std::ldexp(1.0F, exponent()); });
  fill_scales(matrix, [&] { return power_of_two_scale(matrix.format, exponent()); });
}

void make_trained(Random& random, ScaledMatrix& matrix) {
  fill_codes(random, Numbers::kTrained, matrix);
  const float unit = 1 / (3 * std::sqrt(static_cast<float>(matrix.cols)));  // Codes have a deviation of 3.
  if (has_float_scales(matrix.format))
    return fill_float_scales(random, matrix, [&] { return unit * (0.2F + random.uniform()); });
  if (matrix.format != Format::kNvfp4) {
    fill_scales(matrix, [&] { return power_of_two_scale(matrix.format, std::ilogb(unit) + random.between(-2, 1)); });
    return;
  }
  fill_scales(matrix, [&] { return random.between(0x60, 0x7E); });  // 32 to 448.
  const float multiplier = unit / static_cast<float>(random.between(130, 390));
  const bool divides = random.between(0, 1) == 1;
  matrix.global_scale = {divides ? 1 / multiplier : multiplier, divides};
}

void make_exact(Random& random, ScaledMatrix& matrix) {
  fill_codes(random, Numbers::kExact, matrix);
  const int highest = random.between(1, 2);
  fill_powers_of_two(random, matrix, [&] { return random.between(-2, highest); });
  if (matrix.format == Format::kNvfp4) {
    matrix.global_scale = {std::ldexp(1.0F, random.between(-1, 1)), random.between(0, 1) == 1};
  }
}

// The scale that a block happens to have decides which code gives the entry its value.
void make_sparse(Random& random, ScaledMatrix& matrix) {
  const Format format = matrix.format;
  fill_powers_of_two(random, matrix, [&] { return random.between(-1, 1); });
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int entry = 0; entry < 2; ++entry) {
      const int col = random.between(0, static_cast<int>(matrix.cols) - 1);
      const auto value = static_cast<float>(random.between(1, 2) * (2 * random.between(0, 1) - 1));
      const float scale = scale_of(matrix, row, col / block_size(format));
      set_code(matrix, row, col, encode(value / scale, element_of(format)));
    }
  }
}

void set_multiplier(Linear& linear, float multiplier) {
  linear.weight.global_scale = {multiplier};
  for (float& bias : linear.bias) bias *= multiplier;
}

}  // namespace

double rounded(double value, DType dtype) { return round_to(dtype, static_cast<float>(value)); }

Values seeded_input(Random& random, Numbers numbers, DType dtype, int64_t count) {
  const int largest = numbers == Numbers::kExact ? 3 : 1;
  Values values(count);
  for (double& value : values) {
    value = numbers == Numbers::kTrained ? rounded(random.bell(), dtype) : random.between(-largest, largest);
  }
  return values;
}

uint8_t power_of_two_scale(Format format, int exponent) {
  return static_cast<uint8_t>(format == Format::kNvfp4 ? (7 + exponent) << 3 : 127 + exponent);
}

void set_code(const ScaledMatrix& matrix, int64_t row, int64_t col, uint32_t code) {
  auto& byte = const_cast<uint8_t&>(matrix.row_codes(row)[code_bytes(matrix.format, col)]);
  if (is_fp4(matrix.format)) code = col % 2 == 0 ? (byte & 0xF0) | code : (byte & 0x0F) | code << 4;
  byte = static_cast<uint8_t>(code);
}

void set_float_scale(const ScaledMatrix& matrix, int64_t row, int64_t block, float scale) {
  std::memcpy(const_cast<uint8_t*>(matrix.scales_at(row, block * block_size(matrix.format))), &scale, sizeof scale);
}

void set_scale(const ScaledMatrix& matrix, int64_t row, int64_t block, uint32_t byte) {
  if (has_float_scales(matrix.format)) return set_float_scale(matrix, row, block, decode_e8m0(byte));
  const_cast<uint8_t&>(matrix.scales[matrix.scale_offset(row, block)]) = static_cast<uint8_t>(byte);
}

uint8_t* WeightStore::allocate(int64_t bytes, uint8_t fill) { return arrays_.emplace_back(bytes, fill).data(); }

Linear WeightStore::blank(Format format, int64_t rows, int64_t cols) {
  const int64_t scale_bytes = blocks_in(format, cols) * bytes_per_scale(format);
  const ScaledMatrix matrix{.format = format,
                            .rows = rows,
                            .cols = cols,
                            .codes = allocate(rows * code_bytes(format, cols), 0),
                            .codes_stride_bytes = code_bytes(format, cols),
                            .scales = allocate(rows * scale_bytes, power_of_two_scale(format, 0)),
                            .scales_stride_bytes = scale_bytes};
  for (int64_t at = 0; has_float_scales(format) && at < rows * matrix.blocks(); ++at) set_float_scale(matrix, 0, at, 1);
  return {matrix};
}

Linear WeightStore::seeded(Random& random, Numbers numbers, Format format, int64_t rows, int64_t cols, bool has_bias) {
  Linear linear = blank(format, rows, cols);
  switch (numbers) {
    case Numbers::kTrained: make_trained(random, linear.weight); break;
    case Numbers::kExact: make_exact(random, linear.weight); break;
    case Numbers::kSparse: make_sparse(random, linear.weight); break;
  }
  const int largest = numbers == Numbers::kExact ? 50 : 1;
  linear.bias.resize(has_bias ? rows : 0);
  for (float& bias : linear.bias) {
    bias = numbers == Numbers::kTrained ? random.bell() / 2 : static_cast<float>(random.between(-largest, largest));
  }
  return linear;
}

Expert WeightStore::seeded_expert(Random& random, Numbers numbers, Format format, int64_t hidden, int64_t width,
                                  bool has_bias) {
  Expert expert{seeded(random, numbers, format, width, hidden, has_bias),
                seeded(random, numbers, format, width, hidden, has_bias),
                seeded(random, numbers, format, hidden, width, has_bias)};
  if (numbers == Numbers::kSparse && format == Format::kNvfp4) {
    set_multiplier(expert.gate, std::ldexp(1.0F, random.between(0, 1)));
    set_multiplier(expert.up, std::ldexp(1.0F, random.between(-2, -1)));
    set_multiplier(expert.down, std::ldexp(1.0F, random.between(-1, 1)));
  }
  return expert;
}

Linear WeightStore::scattered(const Linear& linear, ScaleLayout layout) {
  constexpr uint8_t kNan = 0xFF;
  const ScaledMatrix& from = linear.weight;
  Linear result = linear;
  ScaledMatrix& to = result.weight;
  if (!has_float_scales(to.format)) to.scale_layout = layout;
  to.codes_stride_bytes += 3;
  to.scales_stride_bytes += 5;
  uint8_t* codes = allocate(1 + to.rows * to.codes_stride_bytes, kNan) + 1;
  to.codes = codes;
  to.scales = allocate(1 + scale_bytes(ScaleLayout::kTiled128x4, to.rows, to.scales_stride_bytes), kNan) + 1;
  for (int64_t row = 0; row < to.rows; ++row) {
    std::memcpy(codes + row * to.codes_stride_bytes, from.row_codes(row), code_bytes(to.format, to.cols));
    for (int64_t block = 0; block < to.blocks(); ++block) {
      has_float_scales(to.format) ? set_float_scale(to, row, block, scale_of(from, row, block))
                                  : set_scale(to, row, block, from.scale(row, block));
    }
  }
  return result;
}

void make_odd(const ScaledMatrix& matrix, int64_t row) {
  const Format format = matrix.format;
  const int size = block_size(format);
  for (int col = 0; col < 2 * size; ++col)
    set_code(matrix, row, col, col % size == 3 ? encode(0.5, element_of(format)) : 0);
  // NVFP4's is negative, and an MX format's are 2^131 apart.
  set_scale(matrix, row, 0, format == Format::kNvfp4 ? power_of_two_scale(format, 1) | 0x80 : 0);
  set_scale(matrix, row, 1, power_of_two_scale(format, 4));
}

Linear every_code(WeightStore& store, Format format, uint32_t byte, bool anchored, bool with_nans) {
  const Element element = element_of(format);
  const uint32_t codes = 2 * element.sign_bit();
  const int64_t k = block_size(format);
  Linear linear = store.blank(format, codes + 2, k);
  for (uint32_t code = 0; code < codes; ++code) {
    if (with_nans || std::isfinite(decode(code, element))) set_code(linear.weight, code, (code + byte) % k, code);
    set_scale(linear.weight, code, 0, byte);
  }
  for (const int64_t row : {codes, codes + 1}) {
    if (anchored) {
      set_code(linear.weight, row, 0, encode(1, element));
    } else {
      set_scale(linear.weight, row, 0, byte);
    }
  }
  return linear;
}

Routing seeded_routing(Random& random, Numbers numbers, int64_t tokens, const MoeShape& shape) {
  const int experts = static_cast<int>(shape.experts);
  Routing routing;
  for (int64_t slot = 0; slot < tokens * shape.top_k; ++slot) {
    const std::span chosen = std::span(routing.ids).last(slot % shape.top_k % experts);
    int64_t id = random.between(0, random.between(0, 1) == 0 ? experts - 1 : experts / 4);
    while (std::ranges::find(chosen, id) != chosen.end()) id = (id + 1) % experts;
    routing.ids.push_back(id);
    routing.weights.push_back(numbers == Numbers::kTrained ? static_cast<float>(random.between(100, 999)) / 999
                                                           : std::ldexp(1.0, random.between(-2, 0)));
  }
  return routing;
}

}  // namespace blockscale::test
