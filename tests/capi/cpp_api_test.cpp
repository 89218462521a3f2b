// The C++ header, with none of the library's own. examples/moe.cpp, which the install test runs, covers the layer.
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <fstream>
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

  std::vector<Line> storage(plan.packed_bytes() / sizeof(Line) + 1);
  const int64_t tag = blockscale::tag(plan.pack({{matrix, bias.data()}}, storage.data()));
  std::vector<uint8_t> unpacked(codes.size());
  matrix.codes = unpacked.data();
  blockscale::unpack(plan.attach(storage.data(), tag), 0, matrix, output.data());
  EXPECT_EQ(unpacked, codes);
  EXPECT_EQ(output, bias);
}

// Four rows of two blocks. The code bytes of block b of row r are all 'a' + 2r + b, and its scale is 'A' + 2r + b.
TEST(CppApi, ReadsPartOfACheckpointsWeight) {
  const std::string header = R"({"p.weight":{"dtype":"U8","shape":[4,32],"data_offsets":[0,128]},)"
                             R"("p.weight_scale":{"dtype":"U8","shape":[4,2],"data_offsets":[128,136]}})";
  const std::string path = testing::TempDir() + "blockscale-" + std::to_string(getpid()) + ".safetensors";
  std::ofstream file(path, std::ios::binary);
  file << static_cast<char>(header.size()) << std::string(7, '\0') << header;
  for (char block = 'a'; block <= 'h'; ++block) file << std::string(16, block);
  file << "ABCDEFGH" << std::flush;
  const blockscale::Checkpoint checkpoint(path.c_str());
  unlink(path.c_str());

  ASSERT_EQ(checkpoint.names().size(), 1);
  const blockscale_stored_weight weight = checkpoint.describe(checkpoint.names()[0]);
  EXPECT_EQ(std::tuple(weight.format, weight.stack, weight.rows, weight.cols), std::tuple(BLOCKSCALE_MXFP4, 0, 4, 64));
  EXPECT_STREQ(weight.scales_tensor, "p.weight_scale");

  std::string codes(32, '?');
  std::string scales(2, '?');
  const blockscale_matrix part{
      .format = BLOCKSCALE_MXFP4, .rows = 2, .cols = 32, .codes = codes.data(), .scales = scales.data()};
  checkpoint.read(part, {.name = "p.weight", .first_row = 1, .row_step = 2, .first_col = 32});
  EXPECT_EQ(codes + scales, std::string(16, 'd') + std::string(16, 'h') + "DH");
  for (const blockscale_read_args& args : {blockscale_read_args{.name = "q.weight"},
                                           {.name = "p.weight", .index = 1},
                                           {.name = "p.weight", .first_row = 3},
                                           {.name = "p.weight", .first_row = -1},
                                           {.name = "p.weight", .row_step = 4},
                                           {.name = "p.weight", .first_col = 16},
                                           {.name = "p.weight", .first_col = 64}}) {
    EXPECT_THROW(checkpoint.read(part, args), blockscale::Error);
  }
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
