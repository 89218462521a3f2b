// Tests the kernels that need a first-use test (see kernels/first_use.h) in child processes, and records the results.
#pragma once

#include <span>
#include <string>

#include "cli/report/output.h"
#include "kernels/first_use.h"

namespace blockscale::cli {

inline constexpr double kUsualTimeLimitSeconds = 30;  // For each kernel.

// Tests all of them again, or with `names` only those.
FirstUseResults run_first_use_tests(const Device& device, double time_limit_seconds,
                                    std::span<const std::string> names = {});

// Tests those that have no result yet. A problem is told on standard error, and leaves them out. Then it
// times the kernels, if that is due.
void test_at_first_use(const Device& device);

// The same for a caller that runs none itself: a problem is an error, and so is a record that cannot be written.
void record_first_use_tests(const Device& device, double time_limit_seconds);

// The child's side.
ExitStatus report_test_results(const Device& device, std::span<const std::string> names);

}  // namespace blockscale::cli
