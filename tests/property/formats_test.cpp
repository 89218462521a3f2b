// What holds for any numbers, in every format and recipe.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/json.h"
#include "checkpoint/tools/scale_search.h"
#include "formats/routing.h"
#include "property/generators.h"
#include "reference/layers.h"

namespace blockscale::test {
namespace {

using Floats = std::vector<float>;

float any_float() { return float_from_bits(static_cast<uint32_t>(any_integer())); }

Recipe any_recipe(Format format) {
  std::vector<Recipe> recipes(kRecipes.begin(), kRecipes.end());
  std::erase_if(recipes, [&](Recipe recipe) { return is_nvfp4_recipe(recipe) != (format == Format::kNvfp4); });
  return one_of(recipes);
}

// Bell-shaped, with each block up to 2^8 below the largest. NVFP4's scales then stay normal.
Floats any_blocks(Format format, int64_t blocks) {
  Random random = any_random();
  const auto highest = static_cast<int>(between(0, 120)) - 60;
  Floats values;
  for (int64_t block = 0; block < blocks; ++block) {
    const int exponent = highest - random.between(0, 8);
    for (int i = 0; i < block_size(format); ++i) values.push_back(std::ldexp(random.bell(), exponent));
  }
  return values;
}

// It points into itself, so it stays where it is made.
struct Quantized {
  Quantized(Format format, Recipe recipe, const Floats& values, int64_t rows = 1, ScaleLayout layout = {})
      : codes(code_bytes(format, std::ssize(values))),
        scales(scale_bytes(layout, rows, std::ssize(values) / rows / block_size(format))),
        args{.output = {.format = format,
                        .rows = rows,
                        .cols = std::ssize(values) / rows,
                        .codes = codes.data(),
                        .scales = scales.data(),
                        .scale_layout = layout,
                        .global_scale = {format == Format::kNvfp4 ? &global_scale : nullptr}},
             .recipe = recipe,
             .dtype = DType::kF32,
             .input = values.data(),
             .compute_global_scale = format == Format::kNvfp4} {
    quantize(cpu_device(), args);
  }
  Quantized(const Quantized&) = delete;

  reference::Values values() const {
    return reference::dequantize({args.output.format,
                                  args.output.rows,
                                  args.output.cols,
                                  codes.data(),
                                  code_bytes(args.output.format, args.output.cols),
                                  scales.data(),
                                  args.output.cols / block_size(args.output.format),
                                  args.output.scale_layout,
                                  {global_scale, global_scale_divides(args.recipe)}});
  }

  std::vector<uint8_t> codes;
  std::vector<uint8_t> scales;
  float global_scale = 1;
  QuantizeArgs args;
};

double squared_error(const reference::Values& got, const Floats& want) {
  return std::transform_reduce(got.begin(), got.end(), want.begin(), 0.0, std::plus{},
                               [](double a, double b) { return (a - b) * (a - b); });
}

RC_GTEST_PROP(AnyFloat, EncodesToACodeThatNoOtherIsNearerThan, ()) {
  const Element element = element_of(any_format());
  const float value = std::ldexp(any_random().bell(), static_cast<int>(between(0, 40)) - 20);
  const double miss = std::abs(double{decode(encode(value, element), element)} - value);
  for (uint32_t code = 0; code <= element.max_code; ++code) {
    RC_ASSERT(miss <= std::abs(double{decode(code, element)} - std::abs(value)));
  }
}

RC_GTEST_PROP(AnyTwoFloats, KeepTheirOrderAsCodesAndAsRanks, ()) {
  const Element element = element_of(any_format());
  const float a = any_float();
  const float b = any_flag() ? any_float() : std::nextafter(a, 0.0F);
  RC_PRE(!std::isnan(a) && !std::isnan(b));
  RC_ASSERT((rank_of(a) < rank_of(b)) == (a < b));
  RC_ASSERT(score_of(rank_of(a)) == a);
  RC_ASSERT(decode(encode(std::min(a, b), element), element) <= decode(encode(std::max(a, b), element), element));
}

// The floor rule clips most: 8 to 6 in E2M1, and 8 to 7 in FP8.
RC_GTEST_PROP(AnyBlock, ComesBackWithinAFractionOfItsLargestValue, ()) {
  const Format format = any_format();
  const int64_t size = block_size(format);
  const Floats values = any_blocks(format, between(1, 70));
  const reference::Values back = Quantized(format, any_recipe(format), values).values();
  for (int64_t first = 0; first < std::ssize(values); first += size) {
    double amax = 0;
    double miss = 0;
    for (int64_t i = first; i < first + size; ++i) {
      amax = std::max<double>(amax, std::abs(values[i]));
      miss = std::max(miss, std::abs(back[i] - values[i]));
      RC_ASSERT(back[i] * values[i] >= 0);
    }
    RC_ASSERT(miss <= amax / (is_fp4(format) ? 4 : 8));
  }
}

RC_GTEST_PROP(AnyBits, GiveNanInJustTheBlocksThatAreNotFinite, ()) {
  const Format format = any_format();
  const int64_t size = block_size(format);
  Random random = any_random();
  Floats values(between(1, 40) * size);
  std::ranges::generate(values, [&] { return float_from_bits(static_cast<uint32_t>(random.bits())); });
  const reference::Values back = Quantized(format, any_recipe(format), values).values();
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    RC_ASSERT(std::isnan(back[i]) != std::ranges::all_of(std::span(values).subspan(i / size * size, size), is_finite));
  }
}

RC_GTEST_PROP(AnyPowerOfTwo, MovesTheScalesAndNoCode, ()) {
  const Format format = any_format();
  const Recipe recipe = any_recipe(format);
  const auto exponent = static_cast<int>(between(1, 30));
  const Floats values = any_blocks(format, between(1, 20));
  Floats larger = values;
  for (float& value : larger) value = std::ldexp(value, exponent);
  const Quantized before(format, recipe, values);
  const Quantized after(format, recipe, larger);
  RC_ASSERT(after.codes == before.codes);
  for (size_t block = 0; block < before.scales.size(); ++block) {
    RC_ASSERT(after.scales[block] == before.scales[block] + (format == Format::kNvfp4 ? 0 : exponent));
  }
}

RC_GTEST_PROP(AnyMxValues, AreNotRoundedASecondTime, ()) {
  const Format format = kFormats.at(between(1, 3));
  const Recipe recipe = one_of(std::array{Recipe::kMxFloor, Recipe::kMxRceil});
  const reference::Values once = Quantized(format, recipe, any_blocks(format, between(1, 20))).values();
  RC_ASSERT(Quantized(format, recipe, Floats(once.begin(), once.end())).values() == once);
}

RC_GTEST_PROP(AnyMatrix, HasTheSameValuesWithTiledScales, ()) {
  const Format format = any_format();
  const Recipe recipe = any_recipe(format);
  const int64_t rows = between(1, 270);
  const Floats values = any_blocks(format, rows * between(1, 9));
  RC_ASSERT(Quantized(format, recipe, values, rows, ScaleLayout::kTiled128x4).values() ==
            Quantized(format, recipe, values, rows).values());
}

RC_GTEST_PROP(AnySearch, LowersTheErrorToWhatItReports, ()) {
  const Format format = any_format();
  const Floats values = any_blocks(format, between(1, 20));
  const Quantized matrix(format, any_recipe(format), values);
  const double before = squared_error(matrix.values(), values);
  const SearchErrors reported = search_scales(matrix.args);
  const double after = squared_error(matrix.values(), values);
  RC_ASSERT(after <= before * (1 + 1e-5));  // The search sums in FP32.
  RC_ASSERT(std::abs(reported.after.error - after) <= 1e-4 * after);
}

RC_GTEST_PROP(AnyDouble, SurvivesJsonBitForBit, ()) {
  const int64_t bits = any_integer();
  RC_PRE(!std::isnan(std::bit_cast<double>(bits)));
  const Json back = Json::parse(Json(Json::Array{bits, std::bit_cast<double>(bits)}).dump(), "text");
  RC_ASSERT(*back.array()->at(0).integer() == bits);
  RC_ASSERT(std::bit_cast<int64_t>(*back.array()->at(1).number()) == bits);
}

}  // namespace
}  // namespace blockscale::test
