// Each row is taken from the model's source in transformers 5.17 to 5.27, and the tests hold it to that source.
#include "checkpoint/model/families.h"

#include <algorithm>

#include "base/text.h"

namespace blockscale {
namespace {

using enum SharedKind;
using enum Trait;

constexpr Router kSoftmax;
constexpr Router kRenormalizedSoftmax{.renormalize = true};
constexpr Router kSigmoid{.score = ScoreFunction::kSigmoid};
constexpr Router kRenormalizedSigmoid{.score = ScoreFunction::kSigmoid, .renormalize = true};
constexpr std::optional<Router> kOwnRouter;

constexpr EnumSet kLikeDeepSeek{kReadsRenormalize, kReadsGroups, kReadsScaling, kChoiceBias};

constexpr ExpertActivation kGptOssActivation{.alpha = 1.702F, .limit = 7, .up_offset = 1};
constexpr ExpertActivation kRelu2{.function = ActivationFunction::kRelu2, .gated = false};
constexpr std::string_view kPlainWidth = "intermediate_size";

constexpr StackLayout kTransposedStacks{
    .gate_up = "experts.gate_up_proj", .down = "experts.down_proj", .transposed = true};
constexpr StackLayout kAriaStacks{.gate_up = "experts.fc1.weight", .down = "experts.fc2.weight", .transposed = true};
constexpr StackLayout kErgoStacks{.up = "up_proj", .down = "down_proj", .transposed = true};
constexpr StackLayout kStepStacks{.gate = "gate_proj.weight", .up = "up_proj.weight", .down = "down_proj.weight"};
constexpr StackLayout kInklingStacks{.gate_up = "experts.w13_weight", .down = "experts.w2_weight", .interleaves = true};
constexpr StackLayout kInklingSharedStacks{
    .gate_up = "shared_experts.shared_w13_weight", .down = "shared_experts.shared_w2_weight", .interleaves = true};

constexpr auto kFamilies = std::to_array<Family>({
    {.model_types = "gpt_oss",
     .router = kRenormalizedSoftmax,
     .traits = {kBiases},
     .activation = kGptOssActivation,
     .width_key = kPlainWidth,
     .stacks = &kGptOssStacks,
     .markers = {"router.bias", "gate.bias", "mlp1_", "experts.gate_up_proj_blocks"},
     .markers_are_unique = true},
    {.model_types = "granitemoe granitemoehybrid granitemoeshared",
     .router = kRenormalizedSoftmax,
     .width_key = kPlainWidth,
     .stacks = &kGraniteStacks,
     .markers = {"router.layer.", "input_linear."},
     .markers_are_unique = true},
    {.model_types =
         "deepseek_v3 deepseek_v32 axk2 dots1 exaone_moe glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa kimi_k2 "
         "kimi_linear minicpm5_moe solar_open",
     .router = kRenormalizedSigmoid,
     .traits = kLikeDeepSeek,
     .shared = kCounted,
     .markers = {"gate.e_score_correction_bias", "shared_experts."}},
    {.model_types = "mixtral minimax",
     .router = kRenormalizedSoftmax,
     .width_key = kPlainWidth,
     .markers = {"experts.0.w1."}},
    {.model_types = "qwen3_moe mellum qwen3_omni_moe",
     .router = kSoftmax,
     .traits = {kReadsRenormalize},
     .markers = {"experts.", "gate.weight"}},

    {"afmoe hy_v3", kRenormalizedSigmoid, {kReadsScaling, kChoiceBias}, kCounted},
    {.model_types = "aria",
     .router = kRenormalizedSoftmax,
     .shared = kCounted,
     .width_key = kPlainWidth,
     .stacks = &kAriaStacks},
    {"bailing_hybrid",
     kRenormalizedSigmoid,
     {kReadsRenormalize, kReadsGroups, kReadsScaling, kChoiceBias, kReadsLimitOfEachLayer},
     kCounted,
     {.clamps_after = true}},
    {"beam mimo_v2_flash", kRenormalizedSigmoid, kLikeDeepSeek},
    {"deepseek_v2 deepseek_ocr2 unlimited_ocr",
     Router{.group_score = GroupScore::kBest},
     {kReadsGroups, kReadsScaling},
     kCounted},
    {"deepseek_v4",
     Router{.score = ScoreFunction::kSqrtSoftplus, .renormalize = true},
     {kReadsScaling, kChoiceBias},
     kCounted,
     {.limit = 10}},
    {"dots3_note", kRenormalizedSigmoid, kLikeDeepSeek, kOwnWidth},
    {"ernie4_5_moe", kRenormalizedSoftmax, {kChoiceBias}, kCounted},
    {"flint", kSigmoid, {kReadsRenormalize}, kOwnWidth},
    {"glm5_next", kRenormalizedSigmoid, kLikeDeepSeek, kCounted, {.limit = 10}},
    {.model_types = "granitemoe_swa",
     .router = kRenormalizedSoftmax,
     .width_key = kPlainWidth,
     .stacks = &kUsualStacks},
    {"hunyuan_v1_moe", kRenormalizedSoftmax, {}, kOwnWidth},
    {.model_types = "hy_v4 hy_v4_vl",
     .router = kRenormalizedSigmoid,
     .traits = {kReadsRenormalize, kReadsGroups, kReadsScaling, kChoiceBias, kOnlyRoutedClamp},
     .shared = kCounted,
     .activation = {.limit = 10},
     .stacks = &kUsualStacks},
    {.model_types = "inkling inkling_mm_model",
     .router = kRenormalizedSigmoid,
     .traits = {kReadsScaling, kChoiceBias, kConverted},
     .shared = kRouted,
     .stacks = &kInklingStacks,
     .shared_stacks = &kInklingSharedStacks},
    {.model_types = "inkling2 inkling2_loop",
     .router = kRenormalizedSigmoid,
     .traits = {kReadsScaling, kChoiceBias, kConverted},
     .activation = {.function = ActivationFunction::kSitu},
     .stacks = &kInklingStacks},
    {.model_types = "jamba", .router = kSoftmax, .width_key = kPlainWidth},
    {"laguna", kRenormalizedSigmoid, {kReadsScaling, kChoiceBias}, kOwnWidth},
    {.model_types = "lara_mini",
     .router = kRenormalizedSoftmax,
     .traits = {kReadsRenormalize, kConverted},
     .shared = kOwnWidth,
     .stacks = &kUsualStacks},
    {"lfm2_moe", kRenormalizedSigmoid, {kReadsRenormalize, kReadsScaling, kChoiceBias}},
    {.model_types = "llama4",
     .router = kSigmoid,
     .shared = kOwnWidth,
     .activation = {.weighs_input = true},
     .width_key = kPlainWidth,
     .stacks = &kTransposedStacks},
    {.model_types = "minimax_m2", .router = kRenormalizedSigmoid, .traits = {kChoiceBias}, .width_key = kPlainWidth},
    {"minimax_m3_vl minimax_m3",
     kRenormalizedSigmoid,
     {kReadsScaling, kChoiceBias, kConverted},
     kOwnWidth,
     kGptOssActivation,
     kPlainWidth},
    {.model_types = "mistral4",
     .router = kRenormalizedSoftmax,
     .traits = {kReadsRenormalize, kReadsGroups, kReadsScaling},
     .shared = kCounted,
     .stacks = &kUsualStacks},
    {"nemotron_h", kRenormalizedSigmoid, kLikeDeepSeek, kOwnWidth, kRelu2},
    {.model_types = "olmoe flex_olmo", .router = kSoftmax, .traits = {kReadsRenormalize}, .width_key = kPlainWidth},
    {"qwen2_moe", kSoftmax, {kReadsRenormalize}, kGated},
    {"qwen3_5_moe", kRenormalizedSoftmax, {}, kGated},
    {"qwen3_next qwen4_exp qwen4_moe", kRenormalizedSoftmax, {kReadsRenormalize}, kGated},
    {.model_types = "qwen3_vl_moe", .router = kRenormalizedSoftmax, .stacks = &kUsualStacks},
    {.model_types = "step3p7 step3p5",
     .router = kRenormalizedSigmoid,
     .traits = {kReadsScaling, kChoiceBias, kReadsLimitOfEachLayer},
     .shared = kOwnWidth,
     .activation = {.clamps_after = true},
     .stacks = &kStepStacks},

    {"axk1 cohere2_moe kolibri1 kolibri1_1 phimoe", kOwnRouter},
    {.model_types = "gemma4 diffusion_gemma",
     .activation = {.function = ActivationFunction::kGeluTanh},
     .stacks = &kUsualStacks},
    {"longcat_flash", kOwnRouter},
    {"mistral_large4", kOwnRouter, {kConverted}},
    {.model_types = "openai_privacy_filter",
     .traits = {kBiases},
     .activation = kGptOssActivation,
     .stacks = &kTransposedStacks},
    {.model_types = "zaya", .stacks = &kUsualStacks},

    // Each of these has a norm after every expert.
    {.model_types = "ergo", .traits = {kOwnExperts}, .activation = kRelu2, .stacks = &kErgoStacks},
    {.model_types = "muse_spark", .traits = {kOwnExperts}, .stacks = &kUsualStacks},
});

}  // namespace

std::span<const Family> families() { return kFamilies; }

const Family* family_of(const Config& config) {
  if (!config.find(kOfNoFamily).is_null()) return nullptr;
  const std::optional<std::string> text_type = config.text("model_type");
  for (const std::string* const named : {text_type ? &*text_type : nullptr, config.document()["model_type"].string()}) {
    if (named == nullptr) continue;
    std::string_view type = *named;
    if (type.ends_with("_text")) type.remove_suffix(std::string_view("_text").size());
    for (const Family& family : kFamilies) {
      if (std::ranges::count(split(family.model_types, ' '), type) > 0) return &family;
    }
  }
  return nullptr;
}

}  // namespace blockscale
