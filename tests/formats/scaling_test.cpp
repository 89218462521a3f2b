#include "formats/scaling.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace blockscale {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// The rules as docs/formats.md words them.
int described_mx_byte(float amax, Element element, Recipe rule) {
  const double target = rule == Recipe::kMxRceil ? amax * static_cast<float>(1.0 / largest(element)) : amax;
  if (target == 0) return 0;
  const int exponent = std::ilogb(target);
  const double mantissa = std::ldexp(target, -exponent);
  bool up = mantissa > 1;
  if (rule == Recipe::kMxFloor) up = false;
  if (rule == Recipe::kMxEven) up = mantissa >= 2 - std::ldexp(1.0, -element.mantissa_bits - 1);
  if (rule == Recipe::kMxEven175) up = mantissa >= 1.75;
  const int element_exponent = rule == Recipe::kMxRceil ? 0 : std::ilogb(largest(element));
  return std::clamp(exponent + (up ? 1 : 0) - element_exponent + 127, 0, 254);
}

// Every threshold is a BF16 number, or within two floats of one.
TEST(MxRules, HoldOnEitherSideOfEveryThreshold) {
  for (const Recipe rule : kRecipes) {
    if (is_nvfp4_recipe(rule)) continue;
    for (const Element element : {e2m1(), e4m3(), e5m2()}) {
      for (int32_t near = 0; near <= int32_t{kFloatInfinityBits}; near += 1 << 16) {
        for (int32_t bits = std::max(near - 3, 0); bits <= near + 3 && is_finite(float_from_bits(bits)); ++bits) {
          const float amax = float_from_bits(bits);
          ASSERT_EQ(mx_scale_byte(amax, element, rule), described_mx_byte(amax, element, rule))
              << name_of(rule) << " of " << amax;
        }
      }
    }
  }
}

TEST(MxRules, DifferWhereTheyShould) {
  const auto bytes = [](Recipe rule) {
    return std::array{mx_scale_byte(4, e2m1(), rule),   mx_scale_byte(6, e2m1(), rule),
                      mx_scale_byte(6.5, e2m1(), rule), mx_scale_byte(7, e2m1(), rule),
                      mx_scale_byte(448, e4m3(), rule), mx_scale_byte(500, e4m3(), rule)};
  };
  using Bytes = std::array<uint32_t, 6>;
  EXPECT_EQ(bytes(Recipe::kMxFloor), (Bytes{127, 127, 127, 127, 127, 127}));
  EXPECT_EQ(bytes(Recipe::kMxRceil), (Bytes{127, 127, 128, 128, 127, 128}));
  EXPECT_EQ(bytes(Recipe::kMxEven), (Bytes{127, 127, 127, 128, 127, 128}));
  EXPECT_EQ(bytes(Recipe::kMxEven175), (Bytes{127, 127, 127, 128, 128, 128}));
  EXPECT_EQ(bytes(Recipe::kMxCeil), (Bytes{127, 128, 128, 128, 128, 128}));
}

TEST(Nvfp4Recipes, DifferOnZeroAndTinyBlocks) {
  struct Case {
    Recipe recipe;
    float global;
    uint32_t zero_block;
    uint32_t tiny_block;
  };
  for (const Case& want : {Case{Recipe::kModelOpt, 2, 0x38, 0x01}, Case{Recipe::kCompressedTensors, 0.5, 0x20, 0x20},
                           Case{Recipe::kCompressedTensorsBf16, 0.5, 0x20, 0x20}, Case{Recipe::kTorchao, 2, 0x08, 0x08},
                           Case{Recipe::kTransformerEngine, 0.5, 0, 0}}) {
    SCOPED_TRACE(name_of(want.recipe));
    EXPECT_EQ(nvfp4_global_scale(5376, want.recipe), want.global);
    EXPECT_EQ(nvfp4_block_scale(5376, want.global, want.recipe).byte, 0x7E);
    EXPECT_EQ(nvfp4_block_scale(12, want.global, want.recipe).byte, 0x38);
    EXPECT_EQ(nvfp4_block_scale(12, want.global, want.recipe).apply(-12), -6);
    EXPECT_EQ(nvfp4_block_scale(0, want.global, want.recipe).byte, want.zero_block);
    EXPECT_EQ(nvfp4_block_scale(1e-6F, want.global, want.recipe).byte, want.tiny_block);
  }
}

TEST(Nvfp4Recipes, FiniteInputNeverGivesAScaleThatCannotBeDecoded) {
  for (const Recipe recipe : kRecipes) {
    if (!is_nvfp4_recipe(recipe)) continue;
    EXPECT_EQ(nvfp4_global_scale(0, recipe), 1);
    for (uint32_t bits = 1; bits < kFloatInfinityBits; bits += bits / 64 + 1) {
      const float amax = float_from_bits(bits);
      const float global = nvfp4_global_scale(amax, recipe);
      ASSERT_TRUE(global > 0 && std::isfinite(global)) << name_of(recipe) << " of " << amax;
      for (const float given : {global, 0.0F, -1.0F, kInfinity, kNan}) {
        ASSERT_LE(nvfp4_block_scale(amax, given, recipe).byte, 0x7E) << name_of(recipe) << " of " << amax;
        ASSERT_LE(nvfp4_block_scale(0, given, recipe).byte, 0x7E) << name_of(recipe) << " under " << given;
      }
    }
  }
}

TEST(BlockScale, IsNanForABlockThatIsNotFinite) {
  for (const Format format : kFormats) {
    for (const Recipe recipe : kRecipes) {
      if (is_nvfp4_recipe(recipe) != (format == Format::kNvfp4)) continue;
      EXPECT_TRUE(std::isnan(decode_scale(block_scale(format, recipe, kInfinity, 1).byte, format)));
      EXPECT_TRUE(std::isnan(decode_scale(block_scale(format, recipe, kNan, 1).byte, format)));
    }
  }
}

}  // namespace
}  // namespace blockscale
