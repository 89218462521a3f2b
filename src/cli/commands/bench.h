#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/flags/cases.h"
#include "cli/flags/kernel_filter.h"
#include "cli/report/output.h"

namespace blockscale::cli {

enum class Mode : uint8_t { kProfile, kTrace, kDryRun, kEnumerate };

constexpr std::string_view name_of(Mode mode) {
  return std::to_array<std::string_view>({"profile", "trace", "dry_run", "enumerate"})[static_cast<size_t>(mode)];
}

struct BenchOptions {
  ProblemFlags problem;
  KernelFlags kernels;
  std::vector<std::string> providers;
  std::string device = "auto";

  Mode mode = Mode::kProfile;
  bool profiling_enabled = true;
  std::optional<int64_t> warmup_iterations;
  int64_t profiling_iterations = 0;  // 0 leaves it to the duration.
  std::optional<double> profiling_duration_ms;
  int64_t min_iterations = 1;

  std::string output;
  std::string report;
  std::vector<std::string> tags;
  bool append = false;
  bool verbose = true;
  bool json = false;

  std::string command;                     // As typed.
  std::vector<std::string> ignored_flags;  // cutlass_profiler's that mean nothing here.
};

ExitStatus bench(const BenchOptions& given);

}  // namespace blockscale::cli
