#include "harness/seeded_weights.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/random.h"
#include "formats/float_scales.h"

namespace blockscale {
namespace {

constexpr double kGateUpDeviation = 2.5;  // Of a product's outputs, for inputs of variance 1.
constexpr double kDownDeviation = 0.25;
constexpr float kBiasDeviation = 0.25F;

// Draws bytes from a fixed list.
struct Palette {
  std::vector<uint8_t> bytes;
  double rms = 0;  // Of the values that they stand for.

  std::vector<uint8_t> draw(int64_t count, Random& random) const {
    std::array<uint8_t, 256> table{};
    for (size_t i = 0; i < table.size(); ++i) table[i] = bytes[i % bytes.size()];
    std::vector<uint8_t> drawn(round_up(count, 8));
    uint8_t* const out = drawn.data();
    for (int64_t i = 0; i < count; i += 8) {
      const uint64_t word = random.bits();
      for (int j = 0; j < 8; ++j) out[i + j] = table[word >> (8 * j) & 0xFF];
    }
    return drawn;
  }
};

template <class Value>
Palette make_palette(std::initializer_list<uint32_t> firsts, uint32_t count, const Value& value) {
  Palette palette;
  for (const uint32_t first : firsts) {
    for (uint32_t byte = first; byte < first + count; ++byte) {
      palette.bytes.push_back(static_cast<uint8_t>(byte));
      palette.rms += std::pow(value(byte), 2);
    }
  }
  palette.rms = std::sqrt(palette.rms / static_cast<double>(palette.bytes.size()));
  return palette;
}

// Every pair of FP4 codes; or FP8's 32 largest magnitudes, with either sign.
Palette code_palette(Format format) {
  const Element element = element_of(format);
  if (is_fp4(format)) return make_palette({0}, 256, [&](uint32_t byte) { return decode(byte & 0xF, element); });
  const uint32_t first = element.max_code - 31;
  return make_palette({first, first | element.sign_bit()}, 32, [&](uint32_t byte) { return decode(byte, element); });
}

// Four binades. NVFP4's are E4M3's highest, as quantizers leave them; the others' lie around `wanted_rms`.
Palette scale_palette(Format format, double wanted_rms) {
  const auto value = [&](uint32_t byte) { return decode_scale(byte, format); };
  if (scale_type_of(format) == ScaleType::kE4m3) return make_palette({e4m3().max_code - 31}, 32, value);
  const double rms_from_one = make_palette({127}, 4, value).rms;
  return make_palette({static_cast<uint32_t>(127 + std::lround(std::log2(wanted_rms / rms_from_one)))}, 4, value);
}

// One for each 128 x 128 values, as DeepSeek's checkpoints have them. That is the most work for a kernel.
std::vector<uint8_t> tile_scales(int64_t rows, int64_t cols, double typical, Random& random) {
  constexpr ScaleTile kTile{128, 128};
  std::vector<float> row(blocks_in(Format::kFp8, cols));
  const size_t row_bytes = row.size() * sizeof(float);
  std::vector<uint8_t> bytes(rows * row_bytes);
  for (int64_t at = 0; at < rows; ++at) {
    const auto draw = [&](int64_t) { return static_cast<float>(typical * (0.5 + random.uniform())); };
    if (at % kTile.rows == 0) repeat_for_blocks(kTile, cols, draw, row.data());
    std::copy_n(reinterpret_cast<const uint8_t*>(row.data()), row_bytes, bytes.data() + at * row_bytes);
  }
  return bytes;
}

// Matrices of one shape. Each is a window on the same random bytes, further along than the one before: all differ in
// every place, and a layer of gigabytes costs one matrix to make.
class MatrixPool {
 public:
  MatrixPool(Layer& layer, int64_t rows, int64_t cols, int64_t matrices, double deviation, uint64_t seed = 0)
      : random_(rows + (seed << 32), layer.storage.size()), has_bias_(layer.desc.has_bias) {
    const Format format = layer.desc.format;
    const double weight_rms = deviation / std::sqrt(static_cast<double>(cols));
    const Palette codes = code_palette(format);
    const auto keep = [&](const Palette& palette, int64_t row_bytes) {
      return layer.storage.emplace_back(palette.draw(rows * row_bytes + matrices * kStepBytes, random_)).data();
    };
    next_ = {.format = format, .rows = rows, .cols = cols};
    next_.codes_stride_bytes = code_bytes(format, cols);
    next_.codes = keep(codes, next_.codes_stride_bytes);
    next_.scales_stride_bytes = next_.row_scale_bytes();
    if (has_float_scales(format)) {
      next_.scales = layer.storage.emplace_back(tile_scales(rows, cols, weight_rms / codes.rms, random_)).data();
      return;
    }
    const Palette scales = scale_palette(format, weight_rms / codes.rms);
    if (has_global_scale(format)) global_scale_ = static_cast<float>(weight_rms / (codes.rms * scales.rms));
    next_.scales = keep(scales, next_.scales_stride_bytes);
  }

  Linear next() {
    Linear linear{next_, std::vector<float>(has_bias_ ? next_.rows : 0)};
    if (has_global_scale(next_.format))
      linear.weight.global_scale.value = global_scale_ * (0.75F + random_.uniform() / 2);
    for (float& bias : linear.bias) bias = bf16_to_float(float_to_bf16(kBiasDeviation * random_.bell()));
    next_.codes += kStepBytes;
    if (!has_float_scales(next_.format)) next_.scales += kStepBytes;
    return linear;
  }

 private:
  static constexpr int64_t kStepBytes = 1009;  // A prime, so that rows of two matrices seldom line up.

  Random random_;
  bool has_bias_;
  float global_scale_ = 1;
  ScaledMatrix next_;
};

}  // namespace

SeededMatrices seeded_matrices(Format format, int64_t rows, int64_t cols, int64_t count, double deviation,
                               uint64_t seed) {
  Layer owner{.desc = {.format = format}};
  MatrixPool pool(owner, rows, cols, count, deviation * std::sqrt(static_cast<double>(cols)), seed);
  SeededMatrices matrices{std::move(owner.storage)};
  for (int64_t index = 0; index < count; ++index) matrices.linears.push_back(pool.next());
  return matrices;
}

Layer seeded_layer(const Preset& model) {
  const MoeShape& shape = model.desc.shape;
  Layer layer{.desc = model.desc, .router = LayerRouter{.choice = model.router}};
  MatrixPool inward(layer, shape.intermediate, shape.hidden, 2 * shape.experts, kGateUpDeviation);
  MatrixPool outward(layer, shape.hidden, shape.intermediate, shape.experts, kDownDeviation);
  for (int64_t expert = 0; expert < shape.experts; ++expert) {
    layer.experts.push_back({model.desc.activation.gated ? inward.next() : Linear{}, inward.next(), outward.next()});
  }

  Random random(shape.experts, shape.hidden);
  layer.router->weight.resize(shape.experts * shape.hidden);
  const float deviation = 1 / std::sqrt(static_cast<float>(shape.hidden));
  for (float& weight : layer.router->weight) weight = deviation * random.bell();
  return layer;
}

}  // namespace blockscale
