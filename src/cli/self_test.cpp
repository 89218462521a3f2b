#include "cli/self_test.h"

#include "base/error.h"
#include "cli/models.h"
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

void test_kernels(const Device& device, Format format, DType dtype, Activations activations, SelfTest& result) {
  const Model model{.format = format, .shape = kShape, .swiglu = kClampedSwiglu, .has_bias = true};
  const Layer layer = seeded_layer(model);
  const std::vector<const Kernel*> kernels = supported_kernels(model.problem(dtype, kTokens, activations), device);
  const std::unique_ptr<Meter> meter = make_meter(device);
  Trial trial(layer, device, *meter, seeded_states(dtype, kTokens, kShape.hidden),
              {seeded_routing(kShape, kTokens, Skew::kZipf, 0)}, activations);
  for (const Kernel* kernel : kernels) {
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

}  // namespace

SelfTest self_test(const Device& device) {
  SelfTest result;
  for (const Format format : kFormats) {
    for (const DType dtype : {DType::kBf16, DType::kF16, DType::kF32}) {
      if (dtype == DType::kF32 && !device.is_cpu()) continue;
      attempt(result, [&] { test_kernels(device, format, dtype, Activations::kAsGiven, result); });
      if (!device.is_cpu() || !is_fp4(format)) continue;
      attempt(result, [&] { test_kernels(device, format, dtype, Activations::kInt8, result); });
    }
  }
  return result;
}

}  // namespace blockscale::cli
