// The reference against values worked out on paper.
#include "reference/layers.h"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "reference/routers.h"
#include "support/kernel_cases.h"
#include "support/seeded.h"

namespace blockscale::test {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::Pointwise;

constexpr int64_t kWidth = 16;
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Rows of kWidth that start with these values, and go on with zeros.
Values padded(std::initializer_list<Values> rows) {
  Values values;
  for (const Values& row : rows) {
    values.insert(values.end(), row.begin(), row.end());
    values.resize(values.size() + kWidth - row.size());
  }
  return values;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

class Reference : public testing::Test {
 protected:
  // output[to] = weight * input[from] + bias; the other outputs are 0.
  Linear wire(int64_t from, int64_t to, float weight, float bias = 0) {
    Linear linear = store.blank(Format::kNvfp4, kWidth, kWidth);
    set_code(linear.weight, to, from, encode(1, e2m1()));
    linear.weight.global_scale = {weight};
    linear.bias.assign(kWidth, 0);
    linear.bias[to] = bias;
    return linear;
  }

  WeightStore store;
};

TEST_F(Reference, DequantizesNibblesScalesAndBothSensesOfTheGlobalScale) {
  const std::array<uint8_t, 16> codes{0xA1, 0x07, 0, 0, 0, 0, 0, 0, 0x05};
  const std::array<uint8_t, 2> scales{0x40, 0x01};  // E4M3's 2 and 2^-9
  ScaledMatrix matrix{.rows = 1, .cols = 32, .codes = codes.data(), .scales = scales.data(), .global_scale = {3}};
  EXPECT_EQ(reference::dequantize(matrix), padded({{3, -6, 36}, {9.0 / 512}}));
  matrix.global_scale.divides = true;
  EXPECT_EQ(reference::dequantize(matrix), padded({{1.0 / 3, -2.0 / 3, 4}, {1.0 / 512}}));
  matrix.format = Format::kMxfp4;
  matrix.global_scale = {};
  EXPECT_EQ(reference::dequantize(matrix), padded({{0x1p-64, -0x1p-63, 6 * 0x1p-63}, {3 * 0x1p-63}}));
}

TEST_F(Reference, GroupsAreCutOffAndLeftoverRowsAreZeros) {
  const std::vector linears{wire(0, 1, 2, 10), wire(0, 1, 100), wire(9, 0, -1)};
  Values input = padded({{1}, {2}, {3}});
  input[kWidth + 9] = 7;
  input[2 * kWidth + 9] = 8;
  EXPECT_EQ(reference::grouped_linear(linears, std::array{1, -4, 1}, input), padded({{0, 12}, {-7}, {}}));
  EXPECT_EQ(reference::grouped_linear(linears, std::array{2, 9, 9}, input), padded({{0, 12}, {0, 14}, {0, 300}}));
}

TEST_F(Reference, MoeWeighsEachSlotAndAddsTheSharedExpertOnce) {
  const std::vector<Expert> experts{{wire(0, 3, 1), wire(1, 3, 2), wire(3, 0, 1, 10)},
                                    {wire(1, 5, 1, 1), wire(0, 5, 1, -4), wire(5, 1, 3)},
                                    {wire(0, 0, -1), wire(0, 0, 1), wire(0, 2, 1)}};
  const MoeShape shape{
      .experts = 2, .top_k = 3, .hidden = kWidth, .intermediate = kWidth, .shared_intermediate = kWidth};
  const std::vector<int64_t> ids{0, 1, 0, -1, 2, 1};
  const Values weights{0.5, 0.25, 0.125, kNan, kNan, 2};
  const Values want =
      padded({{0.625 * (2 * sigmoid(2) * 6 + 10), 0.25 * 3 * (4 * sigmoid(4) * -2), -2 * sigmoid(-2) * 2},
              {0, 2 * 3 * (-1 * sigmoid(-1) * -3), -1 * sigmoid(-1) * 1}});
  EXPECT_THAT(reference::moe(shape, {}, experts, padded({{2, 3}, {1, -2}}), ids, weights),
              Pointwise(DoubleNear(1e-14), want));
}

TEST_F(Reference, ClampsTheGateFromAboveAndUpOnBothSides) {
  const std::vector<Expert> experts{{wire(0, 0, 1), wire(1, 0, 1), wire(0, 0, 1)}};
  const MoeShape shape{.experts = 1, .top_k = 1, .hidden = kWidth, .intermediate = kWidth};
  const Values got = reference::moe(shape, {.alpha = 0.5, .limit = 7, .up_offset = 1}, experts,
                                    padded({{9, -9}, {-9, 9}}), std::vector<int64_t>{0, 0}, Values{1, 1});
  EXPECT_THAT(got, Pointwise(DoubleNear(1e-14), padded({{7 * sigmoid(3.5) * -6}, {-9 * sigmoid(-4.5) * 8}})));
}

// Under a scale of 2, E4M3 steps by 1/256 near zero, and by 2 from 16 to 32.
TEST_F(Reference, Fp8TakesOneScaleForARow) {
  const Values input = padded({{449, 0.007}, {449, 21.1}, {1, 0.007}});
  EXPECT_EQ(reference::linear(wire(1, 0, 1), input, InputQuant::kFp8), padded({{0x1p-7}, {22}, {0.0068359375}}));
}

// The hidden value is 7 * sigmoid(7) * 2^-14. Under gpt-oss's bound of 56 the scale is 1/8, and the least step 2^-12.
TEST_F(Reference, Fp8TakesTheHiddenScaleFromAClampedSwiglu) {
  const std::vector<Expert> experts{{wire(0, 0, 7), wire(0, 0, 0x1p-14F, -1), wire(0, 0, 1)}};
  const auto first_output = [&](float limit) {
    return reference::moe({1, 1, kWidth, kWidth}, {1, limit, 1}, experts, padded({{1}}), std::vector<int64_t>{0},
                          Values{1}, InputQuant::kFp8)[0];
  };
  EXPECT_EQ(first_output(7), 2 * 0x1p-12);
  EXPECT_EQ(first_output(11), 7 * 0x1p-14);
}

TEST_F(Reference, RelativeErrorHidesNoNan) {
  EXPECT_DOUBLE_EQ(reference::relative_error(Values{3, 5}, Values{3, 4}), 0.2);
  EXPECT_EQ(reference::relative_error(Values{0, 0}, Values{0, 0}), 0);
  EXPECT_TRUE(std::isinf(reference::relative_error(Values{1}, Values{0})));
  EXPECT_TRUE(std::isinf(reference::relative_error(Values{kNan, 4}, Values{3, 4})));
  EXPECT_REFUSED(reference::relative_error(Values{1}, Values{1, 2}), "1 values with 2");
}

TEST_F(Reference, RoutersChooseAndWeigh) {
  const Values logits{0, std::log(3), std::log(2), std::log(4)};  // Their sigmoids are 1/2, 3/4, 2/3 and 4/5.
  const auto expect = [&](const Router& router, std::vector<float> bias, int first, int second, const Values& weights) {
    const reference::Routing routing = reference::route(router, 4, 2, logits, bias);
    EXPECT_THAT(routing.ids, ElementsAre(first, second));
    EXPECT_THAT(routing.weights, Pointwise(DoubleNear(1e-15), weights));
  };
  using enum ScoreFunction;
  expect({kSoftmax}, {}, 3, 1, {0.4, 0.3});
  expect({kSoftmax, true}, {}, 3, 1, {4.0 / 7, 3.0 / 7});
  expect({kSigmoid}, {}, 3, 1, {0.8, 0.75});
  expect({kSigmoid, false, 2, 1}, {}, 3, 2, {0.8, 2.0 / 3});
  expect({kSigmoid, true, 2, 1, 2.5}, {0.3F, 0, 0, 0}, 0, 1, {1, 1.5});
}

}  // namespace
}  // namespace blockscale::test
