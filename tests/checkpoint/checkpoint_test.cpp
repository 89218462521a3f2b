#include "checkpoint/model/checkpoint.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "reference/layers.h"
#include "support/scratch.h"

namespace blockscale {
namespace {

using testing::HasSubstr;

// Byte i of each tensor is i % 125: a finite value in every type.
void write_counting(const std::filesystem::path& path, const std::vector<TensorSpec>& specs) {
  SafetensorsWriter writer(path, specs);
  for (size_t index = 0; index < specs.size(); ++index) {
    std::vector<uint8_t> bytes(size_bytes(specs[index]).value_or(0));
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = i % 125;
    writer.append(index, bytes.data(), std::ssize(bytes));
  }
  writer.commit();
}

std::vector<TensorSpec> gpt_oss_layer(int number, int64_t experts, int64_t width) {
  const auto name = [&](std::string_view rest) { return fmt::format("model.layers.{}.mlp.{}", number, rest); };
  return {{name("experts.gate_up_proj_blocks"), "U8", {experts, 2 * width, width / 32, 16}},
          {name("experts.gate_up_proj_scales"), "U8", {experts, 2 * width, width / 32}},
          {name("experts.gate_up_proj_bias"), "BF16", {experts, 2 * width}},
          {name("experts.down_proj_blocks"), "U8", {experts, width, width / 32, 16}},
          {name("experts.down_proj_scales"), "U8", {experts, width, width / 32}},
          {name("experts.down_proj_bias"), "BF16", {experts, width}},
          {name("router.weight"), "BF16", {experts, width}},
          {name("router.bias"), "BF16", {experts}}};
}

class Checkpoints : public testing::Test {
 protected:
  Checkpoint open(const std::vector<TensorSpec>& specs, std::string_view config) const {
    write_counting(scratch_ / "model.safetensors", specs);
    scratch_.write("config.json", config);
    return Checkpoint(scratch_ / ".");
  }

  Scratch scratch_;
};

TEST_F(Checkpoints, GptOssRowsAreInterleavedViewsOfTheFile) {
  const Checkpoint checkpoint = open(gpt_oss_layer(3, 2, 32), R"({"experts_per_token": 2, "swiglu_limit": 2.5})");
  const Layer layer = checkpoint.load_layer();
  EXPECT_EQ(layer.number, 3);
  EXPECT_EQ(layer.desc.activation.limit, 2.5F);
  EXPECT_TRUE(layer.storage.empty());
  const Expert& second = layer.experts[1];
  EXPECT_EQ(second.gate.weight.scale(5, 0), 64 + 10);
  EXPECT_EQ(second.up.weight.scale(5, 0), 64 + 11);
  EXPECT_EQ(second.down.weight.scale(5, 0), 32 + 5);
  EXPECT_EQ(second.up.bias[5],
            checkpoint.shards().at("model.layers.3.mlp.experts.gate_up_proj_bias").floats()[64 + 11]);
}

TEST_F(Checkpoints, AStackMayHaveAGlobalScaleForEachExpert) {
  std::vector<TensorSpec> specs;
  for (const auto& [name, rows] : {std::pair{"input_linear", 32}, std::pair{"output_linear", 16}}) {
    specs.push_back({fmt::format("{}.weight_packed", name), "U8", {2, rows, 8}});
    specs.push_back({fmt::format("{}.weight_scale", name), "F8_E4M3", {2, rows, 1}});
    specs.push_back({fmt::format("{}.weight_global_scale", name), "F32", {2}});
  }
  const Checkpoint checkpoint = open(specs, R"({"hidden_act": "silu"})");
  const Layer layer = checkpoint.load_layer(0, /*with_router=*/false);
  const ScaledMatrix& up = layer.experts[1].up.weight;
  EXPECT_EQ(up.scale(3, 0), 32 + 16 + 3);
  EXPECT_EQ(float_bits(up.global_scale.value), 0x07060504U);
  EXPECT_TRUE(up.global_scale.divides);
}

TEST_F(Checkpoints, ExpertsAndTopKGoToTheLimitAndNoFurther) {
  const auto load = [&](int64_t experts, int top_k) {
    return open(gpt_oss_layer(0, experts, 32), fmt::format(R"({{"num_experts_per_tok": {}}})", top_k))
        .load_layer()
        .desc.shape;
  };
  EXPECT_EQ(load(8192, 64).experts, 8192);
  EXPECT_THAT(error_from([&] { load(8193, 1); }), HasSubstr("the number of experts is 8193, past the limit of 8192"));
  EXPECT_THAT(error_from([&] { load(65, 65); }), HasSubstr("is 65, but must be from 1 to 64, the limit"));
}

int64_t cached_bytes(std::span<const uint8_t> file) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  std::vector<unsigned char> pages(ceil_div(std::ssize(file), page));
  EXPECT_EQ(mincore(const_cast<uint8_t*>(file.data()), file.size(), pages.data()), 0);
  return page * std::ranges::count_if(pages, [](unsigned char state) { return (state & 1) != 0; });
}

TEST_F(Checkpoints, OneLayerIsAllThatIsReadFromTheDisk) {
  std::vector<TensorSpec> specs;
  for (int number = 0; number < 12; ++number)
    std::ranges::copy(gpt_oss_layer(number, 8, 256), std::back_inserter(specs));
  const std::filesystem::path path = scratch_ / "model.safetensors";
  write_counting(path, specs);
  scratch_.write("config.json", R"({"num_experts_per_tok": 2})");
  const int descriptor = ::open(path.c_str(), O_RDONLY);
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
  close(descriptor);
  const MappedFile observer(path);
  if (cached_bytes(observer.bytes()) != 0) GTEST_SKIP() << "this file system keeps the file in memory";

  const Checkpoint checkpoint(path);
  const Layer layer = checkpoint.load_layer(5);
  for (const Expert& expert : layer.experts) {
    for (const Linear* linear : {&expert.gate, &expert.up, &expert.down}) reference::dequantize(linear->weight);
  }
  const int64_t layer_bytes = total_bytes(checkpoint.shards().starting_with("model.layers.5."));
  EXPECT_GE(cached_bytes(observer.bytes()), layer_bytes);
  // The header, and a part of a page at each end of the layer's two runs of tensors.
  EXPECT_LE(cached_bytes(observer.bytes()), layer_bytes + (16 << 10) + 5 * sysconf(_SC_PAGESIZE));
}

}  // namespace
}  // namespace blockscale
