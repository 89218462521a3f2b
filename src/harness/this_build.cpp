#include "harness/this_build.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "arch/targets.h"
#include "base/text.h"
#include "kernels/first_use.h"
#include "kernels/registry.h"

namespace blockscale {

std::vector<std::string> built_targets() {
  std::vector<std::string> targets;
  for (const KernelFile& file : kernel_files()) {
    for (const std::string_view target : split(file.built_targets, ' ')) {
      if (!target.empty() && std::ranges::count(targets, target) == 0) targets.emplace_back(target);
    }
  }
  return targets;
}

bool is_built(const Arch& arch) { return std::ranges::count(built_targets(), arch.target) > 0; }

std::string why_no_code(const Device& device) {
  if (device.is_cpu() || is_built(*device.arch)) return {};
  return fmt::format(
      "this build has no code for {}, which needs target {}: it holds {}. Build with nvcc and "
      "-DBLOCKSCALE_TARGETS={}",
      device.name, device.arch->target, fmt::join(built_targets(), ", "), device.arch->target);
}

std::vector<const Kernel*> first_use_kernels(const Device& device) {
  std::vector<const Kernel*> kernels;
  for (const KernelFile& file : kernel_files()) {
    if (device.is_cpu() || !has_target(file.built_targets, device.arch->target)) continue;
    for (const Kernel& kernel : file.kernels()) {
      if (needs_first_use_test(kernel, device)) kernels.push_back(&kernel);
    }
  }
  return kernels;
}

const MmaProbe* probe_for(const Problem& problem, const Device& device) {
  for (const Verdict& verdict : select(problem, device).verdicts) {
    if (verdict.supported() && verdict.kernel->probe != nullptr) return verdict.kernel->probe;
  }
  return nullptr;
}

bool is_portable(const Kernel& kernel) {
  for (const Feature own : {Feature::kWgmma, Feature::kTcgen05, Feature::kBlockScaledMmaSync}) {
    if (kernel.needs.features.contains(own)) return false;
  }
  return std::ranges::any_of(kernel_files(), [&](const KernelFile& file) {
    return has_target(file.targets, kSm90.target) && split(file.targets, ' ').size() > 1 && file.kernels != nullptr &&
           std::ranges::count(file.kernels(), kernel.name, &Kernel::name) > 0;
  });
}

std::optional<double> competing_us(const Estimate& estimate) {
  return estimate.tier == Tier::kTuned ? estimate.us : std::nullopt;
}

std::optional<double> quotable_us(const Estimate& estimate, const Device& device) {
  return device.is_cpu() || device.rates.fitted ? competing_us(estimate) : std::nullopt;
}

std::string_view label(Evidence evidence) {
  switch (evidence) {
    case Evidence::kRunOnHardware: return "run on hardware";
    case Evidence::kRunAsShadowBuild: return "run as a shadow build";
    case Evidence::kCompiledOnly: return "compiled only";
  }
  return "unknown";
}

}  // namespace blockscale
