// A child writes a line once it has the GPU, then one for each kernel. It stops at the first that fails, since its CUDA
// context may be ruined, and another child takes the rest.
#include "cli/commands/first_use_test.h"

#include <algorithm>

#include "arch/targets.h"
#include "base/error.h"
#include "cli/commands/child_process.h"
#include "cli/commands/first_use_timing.h"
#include "cli/flags/usage.h"
#include "cli/report/progress.h"
#include "harness/known_answers.h"
#include "harness/this_build.h"

namespace blockscale::cli {
namespace {

constexpr std::string_view kReady = "ready";
constexpr std::string_view kPassed = "passed";
constexpr std::string_view kFailedBecause = "failed: ";
constexpr std::string_view kOtherCache = "set BLOCKSCALE_CACHE_DIR to a folder that can be written";
constexpr int kMostHangs = 3;
constexpr int kPtxSlowdown = 10;  // The driver first compiles the kernel's file.

const Kernel& kernel_named(std::string_view name, const Device& device) {
  for (const Kernel* kernel : first_use_kernels(device)) {
    if (kernel->name == name) return *kernel;
  }
  misuse("{} is not a kernel that needs a first-use test on {}", name, device.name);
}

class FirstUseTester {
 public:
  FirstUseTester(const Device& device, double time_limit_seconds)
      : device_(device), limit_(time_limit_seconds * (runs_ptx(*device.arch) ? kPtxSlowdown : 1)), recorder_(device) {}

  const std::string& trouble() const { return recorder_.trouble(); }

  // Each result is recorded at once, since the next kernel may take the machine down.
  FirstUseResults run(std::span<const std::string> names) {
    FirstUseResults results;
    {
      Progress progress("testing kernels");
      for (size_t index = 0; index < names.size(); ++index) {
        progress.update(static_cast<int64_t>(index), std::ssize(names));
        const std::string failure = hangs_ < kMostHangs
                                        ? next_failure(names.subspan(index))
                                        : fmt::format("it was not tried, since {} others hung", kMostHangs);
        recorder_.add(names[index], results[names[index]] = failure);
        if (!failure.empty()) child_.reset();
      }
    }
    if (!trouble().empty())
      fmt::print(stderr, "blockscale: the results hold for this process alone: {}; {}\n", printable(trouble()),
                 kOtherCache);
    return results;
  }

 private:
  // Of the first of `left`. Empty if it passes.
  std::string next_failure(std::span<const std::string> left) {
    if (!child_) start(left);
    const std::optional<std::string> line = child_->read_line(limit_);
    if (line == kPassed) return {};
    if (line && line->starts_with(kFailedBecause)) return line->substr(kFailedBecause.size());
    if (child_->timed_out()) {
      ++hangs_;
      return fmt::format("it did not finish within {} s", limit_.count());
    }
    const ChildProcess::Ending ending = child_->end();
    const std::string why = line.value_or("its process " + ending.how);
    if (line || ending.was_told) fail(Status::kCuda, "the test of {} could not run: {}", left[0], why);
    return why;
  }

  void start(std::span<const std::string> names) {
    constexpr std::chrono::minutes kStartLimit{2};
    std::vector<std::string> arguments{"doctor", fmt::format("--prove=cuda:{}", device_.ordinal), "--as-child"};
    for (const std::string& name : names) arguments.push_back("--kernel=" + name);
    child_ = std::make_unique<ChildProcess>(arguments);
    const std::optional<std::string> line = child_->read_line(kStartLimit);
    if (line != kReady)
      fail(Status::kCuda, "a child process could not use {}: {}", device_.name,
           line ? *line : "it " + child_->end().how);
  }

  const Device& device_;
  std::chrono::duration<double> limit_;
  FirstUseRecorder recorder_;
  std::unique_ptr<ChildProcess> child_;
  int hangs_ = 0;
};

std::vector<std::string> untested_kernels(const Device& device) {
  std::vector<std::string> names;
  for (const Kernel* kernel : first_use_kernels(device)) {
    if (first_use_status(*kernel, device) == FirstUseStatus::kUntested) names.emplace_back(kernel->name);
  }
  return names;
}

void run_untested(FirstUseTester& tester, const Device& device) {
  const std::vector<std::string> untested = untested_kernels(device);  // Another process may have just tested them.
  if (untested.empty()) return;
  fmt::print(stderr, "blockscale: testing {} kernels on {}, once for this driver and build\n", untested.size(),
             printable(device.name));
  const auto failures =
      std::ranges::count_if(tester.run(untested), [](const auto& result) { return !result.second.empty(); });
  if (failures == 0) return;
  fmt::print(
      stderr,
      "blockscale: {} failed, and will not be used; `blockscale doctor` tries again, and gives a report to send us\n",
      failures);
}

void tell(std::string_view line) {
  fmt::print("{}\n", printable(line));
  std::fflush(stdout);
}

}  // namespace

FirstUseResults run_first_use_tests(const Device& device, double time_limit_seconds,
                                    std::span<const std::string> names) {
  std::vector<std::string> chosen;
  for (const std::string& name : names) chosen.emplace_back(kernel_named(name, device).name);
  for (const Kernel* kernel : first_use_kernels(device)) {
    if (names.empty()) chosen.emplace_back(kernel->name);
  }
  return FirstUseTester(device, time_limit_seconds).run(chosen);
}

void test_at_first_use(const Device& device) {
  try {
    if (!untested_kernels(device).empty()) {
      FirstUseTester tester(device, kUsualTimeLimitSeconds);
      run_untested(tester, device);
    }
    time_at_first_use(device, kUsualTimeLimitSeconds);
  } catch (const Error& error) {
    fmt::print(stderr, "blockscale: {}\n", printable(error.what()));
  }
}

void record_first_use_tests(const Device& device, double time_limit_seconds) {
  if (untested_kernels(device).empty()) return;
  FirstUseTester tester(device, time_limit_seconds);
  if (!tester.trouble().empty())
    fail(Status::kIo, "the kernels of {} stay untested: {}; {}", device.name, tester.trouble(), kOtherCache);
  run_untested(tester, device);
}

ExitStatus report_test_results(const Device& device, std::span<const std::string> names) {
  bool ready = false;
  try {
    KnownAnswers answers(device);
    tell(kReady);
    ready = true;
    for (const std::string& name : names) {
      answers.check(kernel_named(name, device));
      tell(kPassed);
    }
    return kDone;
  } catch (const Error& error) {
    // A GPU that is busy or full says nothing about the kernel.
    tell(fmt::format("{}{}", ready && error.status() != Status::kOutOfMemory ? kFailedBecause : "", error.what()));
    return kFailed;
  }
}

}  // namespace blockscale::cli
