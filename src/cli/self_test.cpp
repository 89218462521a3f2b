#include "cli/self_test.h"

#include "base/error.h"
#include "cli/known_answers.h"
#include "cli/models.h"
#include "cli/this_build.h"
#include "cli/trial.h"
#include "kernels/registry.h"

namespace blockscale::cli {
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

void test_layer(const Device& device, Format format, DType dtype, Activations activations, SelfTest& result) {
  const Model model{.format = format, .shape = kShape, .swiglu = kClampedSwiglu, .has_bias = true};
  const Layer layer = seeded_layer(model);
  const std::vector<const Kernel*> kernels = supported_kernels(model.problem(dtype, kTokens, activations), device);
  const std::unique_ptr<Meter> meter = make_meter(device);
  Trial trial(layer, device, *meter, seeded_states(dtype, kTokens, kShape.hidden),
              {seeded_routing(kShape, kTokens, Skew::kZipf, 0)}, activations);
  for (const Kernel* kernel : kernels) {
    if (kernel->needs.proof) continue;
    attempt(result, [&] {
      const MoePlan plan(device, model.desc(dtype, activations), kernel->name);
      trial.run(plan, plan.pack(layer.experts));
      if (!trial.matches()) {
        fail(Status::kInternal, "{} with {} and {} has a relative error of {:.1e}, past the tolerance of {:.0e}",
             kernel->name, name_of(format), name_of(dtype), trial.rel_error(), trial.answer().tolerance());
      }
      ++result.passed;
    });
  }
}

void test_case(const Case& point, const Rig& rig, SelfTest& result) {
  const std::unique_ptr<Workload> workload = make_workload(point, rig);
  for (const Verdict& verdict : select(point.problem, rig.device).verdicts) {
    if (!verdict.supported() || verdict.kernel->needs.proof) continue;
    attempt(result, [&] {
      check_answer(*workload, point, *verdict.kernel);
      ++result.passed;
    });
  }
}

void test_other_operations(const Device& device, SelfTest& result) {
  ProblemFlags flags{.m = {std::to_string(kTokens)}, .n = {"136"}, .k = {"256"}, .models = {"qwen3-30b", "dsv3-tp8"}};
  for (const Operation operation : kOperations) {
    if (operation != Operation::kMoe) flags.operations.emplace_back(name_of(operation));
  }
  for (const Format format : kFormats) flags.formats.emplace_back(name_of(format));
  const std::unique_ptr<Meter> meter = make_meter(device);
  const Rig rig{device, *meter};
  for (const Case& point : cases_of(flags, {.passes = {kNormPasses.begin(), kNormPasses.end()}})) {
    attempt(result, [&] { test_case(point, rig, result); });
  }
}

}  // namespace

SelfTest self_test(const Device& device) {
  if (const std::string why = why_no_code(device); !why.empty()) return {.failures = {why}};
  SelfTest result;
  attempt(result, [&] { test_other_operations(device, result); });
  for (const Format format : kFormats) {
    for (const DType dtype : {DType::kBf16, DType::kF16, DType::kF32}) {
      if (dtype == DType::kF32 && !device.is_cpu()) continue;
      attempt(result, [&] { test_layer(device, format, dtype, Activations::kAsGiven, result); });
      if (!device.is_cpu() || !is_fp4(format)) continue;
      attempt(result, [&] { test_layer(device, format, dtype, Activations::kInt8, result); });
    }
  }
  return result;
}

}  // namespace blockscale::cli
