// The C++ header, with none of the library's own. examples/moe.cpp, which the install test runs, covers the layer.
#include <gtest/gtest.h>

#include <array>
#include <type_traits>
#include <vector>

#include "blockscale/blockscale.hpp"

namespace {

static_assert(std::is_nothrow_move_constructible_v<blockscale::MoePlan> &&
              !std::is_copy_constructible_v<blockscale::MoePlan>);

TEST(CppApi, QuantizesPacksAndMultiplies) {
  std::vector<float> weight(2 * 32, 1.5F);
  std::fill(weight.begin() + 32, weight.end(), -4.0F);
  blockscale_matrix matrix{.format = BLOCKSCALE_MXFP8_E4M3, .rows = 2, .cols = 32};
  std::vector<uint8_t> codes(blockscale::matrix_bytes(matrix).codes);
  std::vector<uint8_t> scales(blockscale::matrix_bytes(matrix).scales);
  matrix.codes = codes.data();
  matrix.scales = scales.data();
  blockscale::quantize(matrix, {.dtype = BLOCKSCALE_F32, .input = weight.data(), .recipe = BLOCKSCALE_MX_FLOOR});
  std::vector<float> restored(weight.size());
  blockscale::dequantize(matrix, {.dtype = BLOCKSCALE_F32, .output = restored.data()});
  EXPECT_EQ(restored, weight);

  const blockscale::GemmPlan plan(
      {.format = matrix.format, .dtype = BLOCKSCALE_F32, .has_bias = 1, .n = 2, .k = 32, .kernel = "cpu_portable"});
  const std::array bias{1.0F, 2.0F};
  const blockscale::Weights weights = plan.pack({{matrix, bias.data()}});
  EXPECT_GE(plan.packed_bytes(), 66);
  EXPECT_EQ(plan.kernel(weights, 1), "cpu_portable");

  struct alignas(256) Line {};
  std::vector<Line> workspace(plan.workspace_bytes(1) / sizeof(Line) + 1);
  const std::vector<float> input(32, 2);
  std::array<float, 2> output{};
  plan.run(weights, {.m = 1,
                     .input = input.data(),
                     .output = output.data(),
                     .workspace = workspace.data(),
                     .workspace_bytes = plan.workspace_bytes(1)});
  EXPECT_EQ(output, (std::array{97.0F, -254.0F}));
}

TEST(CppApi, ThrowsTheStatusAndTheSentence) {
  try {
    const blockscale::GemmPlan plan({.format = BLOCKSCALE_MXFP4, .dtype = BLOCKSCALE_F32, .n = 1, .k = 48});
    FAIL() << "nothing was thrown";
  } catch (const blockscale::Error& error) {
    EXPECT_EQ(error.status(), BLOCKSCALE_INVALID_ARGUMENT);
    EXPECT_STREQ(error.what(), "k is 48, but must be a multiple of mxfp4's block of 32");
  }
}

TEST(CppApi, ReportsTheVersion) { EXPECT_EQ(blockscale::version(), BLOCKSCALE_VERSION); }

}  // namespace
