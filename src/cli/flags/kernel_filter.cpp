#include "cli/flags/kernel_filter.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>

#include "base/error.h"
#include "cli/flags/cutlass_syntax.h"
#include "cli/flags/flag_values.h"
#include "kernels/registry.h"

namespace blockscale::cli {
namespace {

bool matches(const std::string& glob, std::string_view name) {
  return fnmatch(glob.c_str(), std::string(name).c_str(), 0) == 0;
}

bool matches_any(const std::vector<std::string>& globs, std::string_view name) {
  return std::ranges::any_of(globs, [&](const std::string& glob) { return matches(glob, name); });
}

// cutlass_profiler's filters match any part of a name. One that matches a whole name is taken at its word, so that
// "cpu_portable" does not bring "cpu_portable_int8" along.
void widen_to_substring(std::string& glob) {
  for (const KernelFile& file : kernel_files()) {
    if (file.kernels == nullptr) continue;
    if (std::ranges::any_of(file.kernels(), [&](const Kernel& kernel) { return matches(glob, kernel.name); })) return;
  }
  if (!glob.empty()) glob = fmt::format("*{}*", glob);
}

}  // namespace

KernelFilter::KernelFilter(const KernelFlags& flags) : flags_(flags), globs_(flags.globs), ignored_(flags.ignored) {
  if (!flags.file.empty()) std::ranges::move(read_lines(flags.file), std::back_inserter(globs_));
  for (std::string& glob : globs_) {
    const std::optional<FormatPair> pair = formats_in_glob(glob);
    if (!pair) continue;
    if (std::ranges::count(formats_, *pair) == 0) formats_.push_back(*pair);
    glob.assign(1, '*');
  }
  std::ranges::for_each(globs_, widen_to_substring);
  std::ranges::for_each(ignored_, widen_to_substring);
}

bool KernelFilter::passes(std::string_view name) const {
  return (globs_.empty() || matches_any(globs_, name)) && !matches_any(ignored_, name);
}

std::vector<const Kernel*> KernelFilter::kernels_for(const Problem& problem, const Device& device) const {
  std::vector<const Kernel*> kernels = supported_kernels(problem, device);
  std::erase_if(kernels, [&](const Kernel* kernel) { return !passes(kernel->name); });
  if (globs_.empty() && !kernels.empty()) return {&preferred(kernels, problem, device)};
  return kernels;
}

std::vector<const Kernel*> KernelFilter::enumerate(const std::vector<Case>& cases) const {
  EnumSet<Op> ops;
  for (const Case& point : cases) ops.insert(point.problem.op);
  std::vector<const Kernel*> kernels;
  for (const KernelFile& file : kernel_files()) {
    if (file.kernels == nullptr) continue;
    for (const Kernel& kernel : file.kernels()) {
      bool wanted = false;
      ops.for_each([&](Op op) { wanted = wanted || serves(kernel, op); });
      if (wanted && passes(kernel.name)) kernels.push_back(&kernel);
    }
  }
  return kernels;
}

void KernelFilter::refuse(const Case& point, const Device& device) const {
  std::vector<std::string> given;
  if (!flags_.globs.empty()) given.push_back(fmt::format("--kernels={}", fmt::join(flags_.globs, ",")));
  if (!flags_.file.empty()) given.push_back("--kernels-file=" + flags_.file);
  if (!flags_.ignored.empty()) given.push_back(fmt::format("--ignore-kernels={}", fmt::join(flags_.ignored, ",")));
  std::string hint = "--mode=enumerate lists their names";
  for (const Verdict& verdict : select(point.problem, device).verdicts) {
    if (verdict.kernel == nullptr || !passes(verdict.name)) continue;
    hint = fmt::format("{}: {}", verdict.name, verdict.reason);
    break;
  }
  fail(Status::kInvalidArgument, "{} matches no kernel that can run {} on {}; {}", fmt::join(given, " "),
       name_of(point.operation), device.name, hint);
}

}  // namespace blockscale::cli
