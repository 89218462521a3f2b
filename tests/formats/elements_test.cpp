#include "formats/elements.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "formats/format.h"
#include "support/flush_to_zero.h"

namespace blockscale::test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr std::array kElements{e2m1(), e4m3(), e5m2(), e5m10()};

// The finite magnitudes, from the definition.
std::vector<double> magnitudes_of(Element element) {
  std::vector<double> magnitudes;
  const int steps = 1 << element.mantissa_bits;
  for (int code = 0; code <= static_cast<int>(element.max_code); ++code) {
    const double fraction = static_cast<double>(code % steps) / steps;
    magnitudes.push_back(code < steps ? std::ldexp(fraction, 1 - element.bias())
                                      : std::ldexp(1 + fraction, code / steps - element.bias()));
  }
  return magnitudes;
}

uint32_t search_nearest(const std::vector<double>& magnitudes, double magnitude) {
  const auto above = std::ranges::upper_bound(magnitudes, magnitude);
  const auto below = static_cast<uint32_t>(above - magnitudes.begin() - 1);
  if (above == magnitudes.end()) return below;
  const double middle = (above[-1] + above[0]) / 2;
  return magnitude < middle || (magnitude == middle && below % 2 == 0) ? below : below + 1;
}

// Every BF16 and F16 number and every tie, with the floats on either side.
std::vector<float> probes(const std::vector<double>& magnitudes) {
  std::vector<float> values;
  const auto add = [&](float value) {
    if (!std::isnan(value)) {
      values.insert(values.end(), {std::nextafter(value, -kInfinity), value, std::nextafter(value, kInfinity)});
    }
  };
  for (int bits = 0; bits < 1 << 16; ++bits) {
    add(bf16_to_float(bits));
    add(f16_to_float(bits));
  }
  for (size_t i = 1; i < magnitudes.size(); ++i) add(static_cast<float>((magnitudes[i - 1] + magnitudes[i]) / 2));
  return values;
}

TEST(Elements, EveryFiniteCodeDecodesAsDefined) {
  const FlushToZero flush;
  for (const Element element : kElements) {
    const std::vector<double> magnitudes = magnitudes_of(element);
    for (uint32_t code = 0; code <= element.max_code; ++code) {
      const auto want = static_cast<float>(magnitudes[code]);
      ASSERT_EQ(float_bits(decode(code, element)), float_bits(want)) << code;
      ASSERT_EQ(float_bits(decode(code | element.sign_bit(), element)), float_bits(-want)) << code;
    }
  }
}

TEST(Elements, TheEdgesDecode) {
  EXPECT_EQ(magnitudes_of(e2m1()), (std::vector<double>{0, 0.5, 1, 1.5, 2, 3, 4, 6}));
  EXPECT_EQ(largest(e4m3()), 448);
  EXPECT_EQ(largest(e5m2()), 57344);
  EXPECT_EQ(largest(e5m10()), 65504);
  for (const uint32_t code : {0x7F, 0xFF}) EXPECT_TRUE(std::isnan(decode(code, e4m3())));
  for (const uint32_t code : {0x7D, 0x7E, 0x7F, 0xFD}) EXPECT_TRUE(std::isnan(decode(code, e5m2())));
  EXPECT_EQ(decode(0x7C, e5m2()), kInfinity);
  EXPECT_EQ(decode(0xFC, e5m2()), -kInfinity);
}

TEST(Elements, E8m0RunsFromASubnormalToNan) {
  for (int byte = 0; byte < 255; ++byte) EXPECT_EQ(decode_e8m0(byte), std::ldexp(1.0, byte - 127));
  EXPECT_TRUE(std::isnan(decode_e8m0(255)));
}

TEST(Elements, EncodingTakesTheNearestEvenCodeAndSaturates) {
  for (const Element element : kElements) {
    const std::vector<double> magnitudes = magnitudes_of(element);
    const std::vector<float> values = probes(magnitudes);
    std::vector<uint32_t> want;
    want.reserve(values.size());
    for (const float value : values) {
      want.push_back(search_nearest(magnitudes, std::abs(value)) | (std::signbit(value) ? element.sign_bit() : 0));
    }
    for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(encode(values[i], element), want[i]) << values[i];
    const FlushToZero flush;
    ASSERT_TRUE(FlushToZero::is_on());
    for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(encode(values[i], element), want[i]) << values[i];
  }
}

TEST(Elements, NanEncodesWithoutItsSign) {
  for (const float nan : {kNan, -kNan, float_from_bits(kFloatInfinityBits + 1)}) {
    EXPECT_EQ(encode(nan, e2m1()), 0x7);
    EXPECT_EQ(encode(nan, e4m3()), 0x7F);
    EXPECT_EQ(encode(nan, e5m2()), 0x7F);
    EXPECT_EQ(float_to_bf16(nan), 0x7FFF);
    EXPECT_EQ(float_to_f16(nan), 0x7FFF);
  }
}

TEST(Elements, TheSixteenBitCastsRoundToEvenAndOverflow) {
  std::vector<double> magnitudes = magnitudes_of(e5m10());
  magnitudes.push_back(0x1p16);  // Infinity's code comes next.
  for (const float value : probes(magnitudes)) {
    ASSERT_EQ(float_to_f16(value), search_nearest(magnitudes, std::abs(value)) | (std::signbit(value) ? 0x8000 : 0))
        << value;
  }
  for (uint32_t below = 0; below < 0x7F80; ++below) {
    const uint32_t tie = below << 16 | 0x8000;
    ASSERT_EQ(float_to_bf16(float_from_bits(tie - 1)), below);
    ASSERT_EQ(float_to_bf16(float_from_bits(tie)), below + below % 2);
    ASSERT_EQ(float_to_bf16(-float_from_bits(tie + 1)), below + 1 + 0x8000);
  }
}

TEST(ScaleLayout, TilesAre128RowsBy4Blocks) {
  EXPECT_EQ(tiled_scale_offset(1, 0, 5), 16);
  EXPECT_EQ(tiled_scale_offset(32, 0, 5), 4);
  EXPECT_EQ(tiled_scale_offset(127, 3, 5), 511);
  EXPECT_EQ(tiled_scale_offset(0, 4, 5), 512);
  EXPECT_EQ(tiled_scale_offset(128, 0, 5), 1024);
  EXPECT_EQ(scale_bytes(ScaleLayout::kTiled128x4, 129, 5), 2048);
  EXPECT_EQ(scale_bytes(ScaleLayout::kLinear, 129, 5), 645);
}

}  // namespace
}  // namespace blockscale::test
