// What a sweep has found so far.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"
#include "harness/workloads/workload.h"

namespace blockscale::cli {

// With cutlass_profiler's names.
enum class Disposition : uint8_t { kPassed, kIncorrect, kNotRun, kNotSupported };

std::string_view name_of(Disposition disposition);

// One case on one kernel.
struct Row {
  const Case* point = nullptr;
  int64_t case_number = 0;         // From 1.
  const Kernel* kernel = nullptr;  // Null for cuBLAS.
  bool selected = false;
  std::optional<double> estimate_us;
  Disposition disposition = Disposition::kNotRun;
  Cost cost;
  Floor floor;
  Outcome outcome;
  std::optional<double> experts_in_use;

  std::string_view provider() const { return kernel != nullptr ? "blockscale" : "cuBLAS"; }
  std::string name() const;
  bool was_checked() const { return disposition == Disposition::kPassed || disposition == Disposition::kIncorrect; }
  bool was_timed() const { return outcome.timing.calls > 0; }

  // These are for a row that was timed.
  double us() const { return outcome.timing.median_us; }
  double floor_share() const { return floor.us() / us(); }
  double tflops() const { return cost.flops / us() / 1e6; }
  double gb_per_s() const { return static_cast<double>(cost.bytes) / us() / 1e3; }
};

// A column's name, and its text in every row.
using Tag = std::pair<std::string, std::string>;

struct Profile {
  std::string command;
  std::vector<Tag> tags;
  Device device;
  double tflops = 0;    // Measured, unless nothing is timed.
  double gb_per_s = 0;  // Likewise.
  std::optional<std::string> cublas_version;
  std::vector<Row> rows;
  int64_t planned_rows = 0;
  std::optional<std::string> error;  // Why the sweep stopped early.

  int64_t mismatches() const;
};

Json as_json(const Profile& profile);

}  // namespace blockscale::cli
