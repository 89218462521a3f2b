// blockscale explain: which kernel would run a problem, and why each other one would not. It launches nothing.
#include "cli/commands/explain.h"

#include <algorithm>

#include "arch/cuda.h"
#include "arch/targets.h"
#include "cli/commands/device_choice.h"
#include "cli/flags/usage.h"
#include "harness/this_build.h"
#include "kernels/registry.h"

namespace blockscale::cli {
namespace {

// Unlike `run`, it does not fall back from a GPU that cannot run the problem: that is what there is to explain.
Device device_of(const ExplainOptions& options) {
  if (options.arch == "native") return cuda_device(0);
  if (!options.arch.empty()) return nominal_device(arch_named(options.arch));
  if (options.device != "auto") return named_device(options.device);
  return cuda::device_count() > 0 ? cuda_device(0) : cpu_device();
}

// Its estimate over the selected kernel's.
std::optional<double> relative_cost(const Verdict& verdict, const Selection& selection) {
  const std::optional<double> own = competing_us(verdict.estimate);
  if (!own) return std::nullopt;
  const auto best = competing_us(std::ranges::find(selection.verdicts, selection.selected, &Verdict::kernel)->estimate);
  return best ? std::optional(*own / *best) : std::nullopt;
}

// What this GPU would run if it had no kernels of its own.
Json portable_choice(const Device& device, const Problem& problem, const Selection& selection) {
  std::vector<const Kernel*> kernels;
  for (const Verdict& verdict : selection.verdicts) {
    if (verdict.supported() && is_portable(*verdict.kernel)) kernels.push_back(verdict.kernel);
  }
  return kernels.empty() ? Json() : Json(preferred(kernels, problem, device).name);
}

Json or_null(std::optional<double> value) { return value ? Json(*value) : Json(); }

Json as_json(const Device& device, const Case& point, const Selection& selection) {
  Json::Array kernels;
  for (const Verdict& verdict : selection.verdicts) {
    kernels.emplace_back(Json::Object{{"name", verdict.name},
                                      {"supported", verdict.supported()},
                                      {"reason", verdict.reason},
                                      {"smem_bytes", verdict.kernel != nullptr ? verdict.kernel->needs.smem_bytes : 0},
                                      {"estimate_us", or_null(quotable_us(verdict.estimate, device))},
                                      {"relative_cost", or_null(relative_cost(verdict, selection))}});
  }
  const Kernel* const selected = selection.selected;
  const bool gpu = !device.is_cpu();
  return Json::Object{{"device", device.name},
                      {"arch", gpu ? Json(device.arch->sm) : Json()},
                      {"target", gpu ? Json(device.arch->target) : Json()},
                      {"evidence", gpu ? Json(label(device.arch->evidence)) : Json()},
                      {"smem_limit_bytes", gpu ? Json(device.arch->smem_per_block) : Json()},
                      {"operation", name_of(point.operation)},
                      {"case", point.label()},
                      {"size", point.size.m},
                      {"selected", selected != nullptr ? Json(selected->name) : Json()},
                      {"portable", selected != nullptr && gpu ? Json(is_portable(*selected)) : Json()},
                      {"portable_choice", portable_choice(device, point.problem, selection)},
                      {"kernels", std::move(kernels)}};
}

std::string describe(const Verdict& verdict, const Selection& selection, const Device& device) {
  if (!verdict.supported()) return "no: " + verdict.reason;
  const bool selected = verdict.kernel == selection.selected;
  const std::string_view status = selected ? "selected" : "can run";
  const std::optional<double> cost = relative_cost(verdict, selection);
  // A plan keeps to one set of kernels, so one outside of it can be quicker at this size.
  const std::string_view why_not =
      cost && *cost < 1 ? ", but other kernels suit the whole range of batch sizes better" : "";
  if (const auto us = quotable_us(verdict.estimate, device))
    return fmt::format("{}: estimated at {:.1f} us{}", status, *us, why_not);
  if (cost) {
    return selected ? "selected: the lowest estimate"
                    : fmt::format("can run: estimated to take {:.2f} times as long{}", *cost, why_not);
  }
  if (verdict.estimate.tier == Tier::kLastResort) return fmt::format("{}: the last resort", status);
  if (verdict.estimate.tier == Tier::kPortable)
    return fmt::format("{}: a fallback, ranked after this GPU's own kernels", status);
  return selected ? "selected: the first that can run" : "can run: it comes later in the order of preference";
}

void print_text(const Device& device, const Case& point, const Selection& selection) {
  if (device.is_cpu()) {
    fmt::print("device    {}; threads: {}\n", printable(device.name), device.cores);
  } else {
    const Arch& arch = *device.arch;
    fmt::print("device    {} ({}); {} SMs, {} bytes of shared memory per block\n", printable(device.name),
               device.is_nominal() ? std::string(arch.devices) : fmt::format("sm_{}", arch.sm), device.cores,
               arch.smem_per_block);
    fmt::print("evidence  {}\n", label(arch.evidence));
    if (runs_ptx(arch)) fmt::print("code      the portable kernels' PTX, since {}\n", why_ptx(arch));
  }
  fmt::print("problem   {}; {}\n", point.heading(), point.label(0));
  if (const Kernel* const kernel = selection.selected) {
    fmt::print(
        "selected  {}{}\n\n", printable(kernel->name),
        is_portable(*kernel) ? fmt::format(", a portable kernel, not one written for sm_{}", device.arch->sm) : "");
  } else {
    fmt::print("selected  none\n\n");
  }

  std::vector<Verdict> verdicts = selection.verdicts;
  std::ranges::stable_sort(verdicts, {}, [](const Verdict& one) { return std::pair(!one.supported(), one.estimate); });
  size_t width = 0;
  for (const Verdict& verdict : verdicts) width = std::max(width, verdict.name.size());
  fmt::print("{:<{}}  {:>10}  verdict\n", "kernel", width, "smem_bytes");
  for (const Verdict& verdict : verdicts) {
    fmt::print("{:<{}}  {:>10}  {}\n", printable(verdict.name), width,
               verdict.kernel != nullptr ? std::to_string(verdict.kernel->needs.smem_bytes) : "",
               printable(describe(verdict, selection, device)));
  }
}

}  // namespace

ExitStatus explain(const ExplainOptions& options) {
  const std::vector<Case> cases = cases_of(options.problem, one_case_defaults());
  if (cases.size() != 1) misuse("explain takes one problem, but these flags give {}", cases.size());
  const Case& point = cases.front();
  const Device device = device_of(options);
  const Selection selection = select(point.problem, device);
  if (options.json) {
    print_json(as_json(device, point, selection));
  } else {
    print_text(device, point, selection);
  }
  if (selection.selected != nullptr) return kDone;
  const std::string no_code = why_no_code(device);
  fmt::print(stderr, "blockscale: {}\n",
             printable(no_code.empty() ? fmt::format("no kernel runs this problem on {}", device.name) : no_code));
  return kFailed;
}

}  // namespace blockscale::cli
