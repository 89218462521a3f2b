// The child writes the record as it goes, and then one line. The parent adds why it stopped, which marks the end.
#include "cli/commands/first_use_timing.h"

#include "base/environment.h"
#include "base/error.h"
#include "cli/commands/child_process.h"
#include "harness/calibrating.h"
#include "harness/this_build.h"
#include "kernels/calibration.h"
#include "kernels/first_use.h"

namespace blockscale::cli {
namespace {

constexpr std::string_view kAllTimed = "done";
constexpr std::string_view kFailedKernel = "failed: ";  // Its name and the reason follow.

bool is_unmeasured(const Device& device) { return !device.is_cpu() && !device.rates.fitted && is_built(*device.arch); }

bool has_ended(const Json& record) { return record["ended"] == Json(true); }

// Returns why it stopped. A kernel that fails is recorded so, and another child starts without it.
std::string run_children(const Device& device, std::chrono::duration<double> limit, FirstUseRecorder& recorder) {
  const auto end = std::chrono::steady_clock::now() + limit;
  for (;;) {
    ChildProcess child({"doctor", fmt::format("--prove=cuda:{}", device.ordinal), "--as-child"});
    const std::optional<std::string> line = child.read_line(end - std::chrono::steady_clock::now());
    if (!line) return child.timed_out() ? "the time ran out" : "its process " + child.end().how;
    if (!line->starts_with(kFailedKernel)) return *line;
    const size_t space = line->find(' ', kFailedKernel.size());
    const std::string kernel = line->substr(kFailedKernel.size(), space - kFailedKernel.size());
    recorder.add(kernel, line->substr(space + 1));
    fmt::print(stderr, "blockscale: {} failed, and will not be used: {}\n", kernel, line->substr(space + 1));
  }
}

size_t rates_in(const Json& record) { return record["rates"].array() != nullptr ? record["rates"].array()->size() : 0; }

void time_kernels(const Device& device, double time_limit_seconds, bool again) {
  FirstUseRecorder recorder(device);
  read_timings_again(device);
  const Json before = recorded_timings(device);
  if (!recorder.trouble().empty() || (has_ended(before) && !again)) return;
  const std::chrono::duration<double> limit(2 * time_limit_seconds);
  fmt::print(stderr, "blockscale: timing the kernels on {}, for at most {} s\n", printable(device.name), limit.count());
  const std::string stopped = run_children(device, limit, recorder);

  read_timings_again(device);
  Json record = recorded_timings(device);
  if (record.is_null()) record = Json::Object{{"floors", Json()}, {"times", Json::Array{}}, {"rates", Json::Array{}}};
  if (stopped != kAllTimed && has_ended(before) && rates_in(before) > 0 && rates_in(before) >= rates_in(record)) {
    record_timings(device, before);
    fmt::print(stderr, "blockscale: the earlier times stay, since {}\n", printable(stopped));
    return;
  }
  record.set("stopped", stopped != kAllTimed ? Json(stopped) : Json());
  record.set("ended", true);
  record_timings(device, std::move(record));
  if (stopped == kAllTimed) return;
  fmt::print(stderr, "blockscale: some kernels keep their default rates, since {}; `blockscale doctor` tries again\n",
             printable(stopped));
}

}  // namespace

void time_at_first_use(const Device& device, double time_limit_seconds) {
  if (is_unmeasured(device) && !is_switched_on("BLOCKSCALE_UNPROVEN_KERNELS") && !has_ended(recorded_timings(device)))
    time_kernels(device, time_limit_seconds, false);
}

void time_again(const Device& device, double time_limit_seconds) {
  if (is_unmeasured(device)) time_kernels(device, time_limit_seconds, true);
}

ExitStatus report_timing(const Device& device) {
  try {
    calibrate(device, [&](const Json& record) { record_timings(device, record); });
    fmt::print("{}\n", kAllTimed);
    return kDone;
  } catch (const KernelFailure& failure) {
    fmt::print("{}{} {}\n", kFailedKernel, failure.kernel, printable(failure.what()));
    return kFailed;
  } catch (const Error& error) {
    fmt::print("{}\n", printable(error.what()));
    return kFailed;
  }
}

}  // namespace blockscale::cli
