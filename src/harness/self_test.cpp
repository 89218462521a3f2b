#include "harness/self_test.h"

#include "base/error.h"
#include "harness/known_answers.h"
#include "harness/layer_run.h"
#include "harness/seeded_weights.h"
#include "harness/this_build.h"
#include "kernels/registry.h"

namespace blockscale {
namespace {

constexpr MoeShape kShape{.experts = 6, .top_k = 2, .hidden = 256, .intermediate = 128};
constexpr int64_t kTokens = 37;

// Notes an error and goes on, since one fault should not hide the next.
template <class Step>
void attempt(SelfTest& result, const Step& step) {
  try {
    step();
  } catch (const Error& error) {
    result.failures.emplace_back(error.what());
  }
}

void test_layer(const Device& device, Format format, DType dtype, InputQuant input_quant, SelfTest& result) {
  const Preset model{.desc = gpt_oss_layer(format, kShape)};
  const Layer layer = seeded_layer(model);
  const std::vector<const Kernel*> kernels = supported_kernels(model.problem(dtype, kTokens, input_quant), device);
  const std::unique_ptr<Timer> timer = make_timer(device);
  LayerRun layer_run(layer, device, *timer, seeded_states(dtype, kTokens, kShape.hidden),
                     {seeded_routing(kShape, kTokens, Skew::kZipf, 0)}, input_quant);
  for (const Kernel* kernel : kernels) {
    if (kernel->needs.first_use_test) continue;
    attempt(result, [&] {
      const MoePlan plan(device, model.desc.with_input(dtype, input_quant), kernel->name);
      layer_run.run(plan, plan.pack(layer.experts));
      if (!layer_run.matches()) {
        fail(Status::kInternal, "{} with {} and {} has a relative error of {:.1e}, past the tolerance of {:.0e}",
             kernel->name, name_of(format), name_of(dtype), layer_run.rel_error(), layer_run.reference().tolerance());
      }
      ++result.passed;
    });
  }
}

void test_case(const Case& point, const RunSettings& settings, SelfTest& result) {
  const std::unique_ptr<Workload> workload = make_workload(point, settings);
  for (const Verdict& verdict : select(point.problem, settings.device).verdicts) {
    if (!verdict.supported() || verdict.kernel->needs.first_use_test) continue;
    attempt(result, [&] {
      check_answer(*workload, point, *verdict.kernel);
      ++result.passed;
    });
  }
}

std::vector<Case> other_operations() {
  using enum Operation;
  std::vector<Case> cases;
  for (const Format format : kWeightFormats) {
    const Case matrix{.problem = {.format = format}, .size = {kTokens, 0, 256}};
    const auto add = [&](Operation operation) -> Case& {
      Case& point = cases.emplace_back(matrix);
      point.operation = operation;
      if (is_gemm(operation)) point.size.n = 136;
      return point;
    };
    add(kGemm);
    add(kGroupedGemm).groups = 8;
    if (has_float_scales(format)) continue;
    add(kBlockScaledGemm).a_format = format;
    add(kQuantize);
    add(kDequantize);
    add(kRmsNorm).pass = NormPass::kEval;
    // Only MXFP8 is quantized down columns, and the backward pass has no format.
    if (!is_fp4(format)) add(kRmsNorm).pass = NormPass::kTrain;
    if (format == kFormats.front()) add(kRmsNorm).pass = NormPass::kBackward;
  }
  for (const std::string_view name : {"qwen3-30b", "dsv3-tp8"}) {
    cases.push_back({.operation = kRoute, .size = {kTokens}, .model = find_preset(name)});
  }
  for (Case& point : cases) point.derive_problem();
  return cases;
}

void test_other_operations(const Device& device, SelfTest& result) {
  const std::unique_ptr<Timer> timer = make_timer(device);
  const RunSettings settings{device, *timer};
  for (const Case& point : other_operations()) attempt(result, [&] { test_case(point, settings, result); });
}

}  // namespace

SelfTest self_test(const Device& device) {
  if (const std::string why = why_no_code(device); !why.empty()) return {.failures = {why}};
  SelfTest result;
  attempt(result, [&] { test_other_operations(device, result); });
  for (const Format format : kWeightFormats) {
    for (const DType dtype : {DType::kBf16, DType::kF16, DType::kF32}) {
      if (dtype == DType::kF32 && !device.is_cpu()) continue;
      attempt(result, [&] { test_layer(device, format, dtype, InputQuant::kAsGiven, result); });
      if (!device.is_cpu() || !is_fp4(format)) continue;
      attempt(result, [&] { test_layer(device, format, dtype, InputQuant::kInt8, result); });
    }
  }
  return result;
}

}  // namespace blockscale
