#include "harness/presets.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/error.h"

namespace blockscale {
namespace {

using enum Format;
using enum ScoreFunction;

constexpr Router kSoftmaxRouter{.renormalize = true};
constexpr Router kSigmoidRouter{.score = kSigmoid, .renormalize = true};
constexpr Router kDeepSeekV3Router{
    .score = kSigmoid, .renormalize = true, .groups = 8, .groups_kept = 4, .scaling = 2.5F};
constexpr Router kDeepSeekV4Router{.score = kSqrtSoftplus, .renormalize = true, .scaling = 1.5F};

constexpr ExpertActivation kClamped{.limit = 10};
constexpr ExpertActivation kRelu2{.function = ActivationFunction::kRelu2, .gated = false};
constexpr ExpertActivation kSitu{.function = ActivationFunction::kSitu, .situ_beta = 4, .situ_linear_beta = 25};
constexpr ExpertActivation kWeighedInput{.weighs_input = true};

constexpr MoeDesc layer(Format format, const MoeShape& shape, const ExpertActivation& activation = {}) {
  return {.format = format, .shape = shape, .activation = activation};
}

// Shapes are experts, top-k, hidden, intermediate. dsv3-tp8 is one of eight ranks' share of the routed experts. Where
// the experts work in a latent space, as the larger Nemotrons' and Kimi K3's do, `hidden` is that space's width.
constexpr auto kPresets = std::to_array<Preset>({
    {"gpt-oss-20b", gpt_oss_layer(kMxfp4, {32, 4, 2880, 2880}), kSoftmaxRouter},
    {"gpt-oss-120b", gpt_oss_layer(kMxfp4, {128, 4, 2880, 2880}), kSoftmaxRouter},
    {"qwen3-30b", layer(kNvfp4, {128, 8, 2048, 768}), kSoftmaxRouter},
    {"dsv3-tp8", layer(kNvfp4, {256, 8, 7168, 256}), kDeepSeekV3Router},
    {"mixtral-8x7b", layer(kNvfp4, {8, 2, 4096, 14336}), kSoftmaxRouter},
    {"qwen3-235b", layer(kNvfp4, {128, 8, 4096, 1536}), kSoftmaxRouter},
    {"qwen3.5-122b", layer(kNvfp4, {256, 8, 3072, 1024}), kSoftmaxRouter},
    {"qwen3.5-397b", layer(kNvfp4, {512, 10, 4096, 1024}), kSoftmaxRouter},
    {"qwen3.6-35b", layer(kNvfp4, {256, 8, 2048, 512}), kSoftmaxRouter},
    {"deepseek-v3", layer(kNvfp4, {256, 8, 7168, 2048}), kDeepSeekV3Router},
    {"deepseek-v4-flash", layer(kMxfp4, {256, 6, 4096, 2048}, kClamped), kDeepSeekV4Router},
    {"deepseek-v4-pro", layer(kMxfp4, {384, 6, 7168, 3072}, kClamped), kDeepSeekV4Router},
    {"gemma-4-26b", layer(kNvfp4, {128, 8, 2816, 704}, {.function = ActivationFunction::kGeluTanh}), kSoftmaxRouter},
    {"glm-5", layer(kNvfp4, {256, 8, 6144, 2048}), kSigmoidRouter},
    {"glm-5.3-flash", layer(kNvfp4, {288, 8, 4096, 2048}, kClamped), kSigmoidRouter},
    {"kimi-k2.5", layer(kNvfp4, {384, 8, 7168, 2048}), kSigmoidRouter},
    {"kimi-k3", layer(kMxfp4, {896, 16, 3584, 3072}, kSitu), kSigmoidRouter},
    {"llama-4-scout", layer(kNvfp4, {16, 1, 5120, 8192}, kWeighedInput), {.score = kSigmoid}},
    {"llama-4-maverick", layer(kNvfp4, {128, 1, 5120, 8192}, kWeighedInput), {.score = kSigmoid}},
    {"minimax-m2.5", layer(kNvfp4, {256, 8, 3072, 1536}), kSigmoidRouter},
    {"minimax-m3", layer(kMxfp8E4m3, {128, 4, 6144, 3072}, {.alpha = 1.702F, .limit = 7, .up_offset = 1}),
     kSigmoidRouter},
    {"mistral-small-4", layer(kNvfp4, {128, 4, 4096, 2048}), kSoftmaxRouter},
    {"nemotron-3-nano", layer(kNvfp4, {128, 6, 2688, 1856}, kRelu2), kSigmoidRouter},
    {"nemotron-3-super", layer(kNvfp4, {512, 22, 1024, 2688}, kRelu2), kSigmoidRouter},
    {"nemotron-3-ultra", layer(kNvfp4, {512, 22, 2048, 5120}, kRelu2), kSigmoidRouter},
    {"step-3.7-flash", layer(kNvfp4, {288, 8, 4096, 1280}, {.limit = 7, .clamps_after = true}), kSigmoidRouter},
});

}  // namespace

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const Preset& model : kPresets) names.emplace_back(model.name);
  return names;
}

const Preset& find_preset(std::string_view name) {
  const auto* const model = std::ranges::find(kPresets, name, &Preset::name);
  if (model == kPresets.end()) {
    fail(Status::kInvalidArgument, "there is no model '{}'; the models are {}", name, fmt::join(preset_names(), ", "));
  }
  return *model;
}

}  // namespace blockscale
