// The second rounding of NVFP4 weights, against values worked out on paper.
#include "formats/weight_rounding.h"

#include <gtest/gtest.h>

#include <cmath>

namespace blockscale::test {
namespace {

TEST(WeightRounding, ToE4m3KeepsFourBitsUnderTheRowsPowerOfTwo) {
  constexpr auto kE4m3 = WeightRounding::kE4m3;
  EXPECT_EQ(rounding_unit(kE4m3, 448), 8);
  EXPECT_EQ(rounded_units(kE4m3, 6, 448, 448), 320);     // 336 is a tie.
  EXPECT_EQ(rounded_units(kE4m3, -1.5, 9, 448), -1.75);  // From 1.6875.
  EXPECT_EQ(rounded_units(kE4m3, 4, 13, 448), 6.5);
  EXPECT_EQ(rounded_units(kE4m3, 0.5, 0x1p-9F, 448), 0);
}

TEST(WeightRounding, ToInt8TakesTheRowsLargestTo127AndIsWithinItsStepsRounding) {
  constexpr auto kInt8 = WeightRounding::kInt8;
  for (uint32_t top = 1; top <= e4m3().max_code; ++top) {
    const float largest_scale = decode(top, e4m3());
    ASSERT_EQ(rounded_units(kInt8, -6, largest_scale, largest_scale), -127);
    for (uint32_t index = 0; index < 16 * (top + 1); ++index) {
      const float element = decode(index % 16, e2m1());
      const float scale = decode(index / 16, e4m3());
      const double exact = element * scale / rounding_unit(kInt8, largest_scale);
      ASSERT_LE(std::abs(rounded_units(kInt8, element, scale, largest_scale) - exact), 0.5 + 6.01 / 256);
    }
  }
}

}  // namespace
}  // namespace blockscale::test
