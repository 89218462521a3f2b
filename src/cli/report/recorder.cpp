#include "cli/report/recorder.h"

#include <fmt/format.h>

#include <cstdio>

#include "base/atomic_file.h"
#include "base/error.h"
#include "cli/report/output.h"
#include "cli/report/page.h"

namespace blockscale::cli {
namespace {

// As cutlass_profiler names them.
std::string csv_path(std::string_view output, Operation operation) {
  constexpr std::string_view kSuffix = ".csv";
  if (output.ends_with(kSuffix)) output.remove_suffix(kSuffix.size());
  return fmt::format("{}.{}{}", output, name_of(operation), kSuffix);
}

void check_writable(const std::string& path) { [[maybe_unused]] const AtomicFile dropped(path); }

}  // namespace

Recorder::Recorder(const Destinations& destinations, Profile profile, std::span<const Case> cases)
    : destinations_(destinations), profile_(std::move(profile)), table_(cases) {
  if (!destinations.report.empty()) check_writable(destinations.report);
  if (writes_json()) {
    check_writable(destinations.output);
  } else if (!destinations.output.empty()) {
    for (const Case& point : cases) {
      csv_files_.try_emplace(point.operation, csv_path(destinations.output, point.operation), destinations.append,
                             profile_);
    }
  }
  progress_.update(0, profile_.planned_rows);
  guard_.emplace([this] { close_after_signal(); });
}

void Recorder::set_ceilings(double tflops, double gb_per_s) {
  const std::scoped_lock lock(mutex_);
  profile_.tflops = tflops;
  profile_.gb_per_s = gb_per_s;
}

void Recorder::add(const Row& row) {
  const std::scoped_lock lock(mutex_);
  profile_.rows.push_back(row);
  if (const auto file = csv_files_.find(row.point->operation); file != csv_files_.end())
    file->second.write(profile_, row);
  if (std::chrono::steady_clock::now() >= next_save_) save_documents();
  if (destinations_.table && !destinations_.json) {
    progress_.erase();
    fmt::print("{}", table_.last_row(profile_));
    std::fflush(stdout);
  }
  progress_.update(std::ssize(profile_.rows), profile_.planned_rows);
}

void Recorder::warn(std::string_view sentence) {
  const std::scoped_lock lock(mutex_);
  progress_.erase();
  fmt::print(stderr, "blockscale: {}\n", printable(sentence));
}

const Profile& Recorder::finish(std::optional<std::string> error) {
  const std::scoped_lock lock(mutex_);
  close(std::move(error));
  return profile_;
}

// These are written whole each time, so they wait for long enough to stay a small part of the sweep.
void Recorder::save_documents() {
  constexpr int kWaitPerSave = 20;
  const auto start = std::chrono::steady_clock::now();
  if (writes_json()) write_file(destinations_.output, as_json(profile_).dump(Json::Style::kReport));
  if (!destinations_.report.empty()) write_file(destinations_.report, report_page(profile_));
  next_save_ = start + kWaitPerSave * (std::chrono::steady_clock::now() - start);
}

void Recorder::close(std::optional<std::string> error) {
  if (std::exchange(closed_, true)) return;
  profile_.error = std::move(error);
  progress_.erase();
  // Without a row, an earlier run's files are worth more than new ones.
  bool saved = !profile_.rows.empty();
  try {
    if (saved) save_documents();
  } catch (const Error& failure) {
    profile_.error = profile_.error.value_or(failure.what());
    saved = false;
  }
  if (destinations_.json) {
    print_json(as_json(profile_));
  } else if (destinations_.table && saved) {
    for (const auto& [operation, file] : csv_files_) {
      if (file.has_rows()) fmt::print("wrote {}\n", printable(file.path().string()));
    }
    if (writes_json()) fmt::print("wrote {}\n", printable(destinations_.output));
    if (!destinations_.report.empty()) fmt::print("wrote {}\n", printable(destinations_.report));
  }
  std::fflush(stdout);
}

void Recorder::close_after_signal() {
  mutex_.lock();  // For good: the process is about to end, and the sweep must add nothing more.
  if (closed_) return;
  try {
    close("interrupted");
    fmt::print(stderr, "blockscale: interrupted after {} of {} rows\n", profile_.rows.size(), profile_.planned_rows);
  } catch (const std::exception& error) {
    fmt::print(stderr, "blockscale: {}\n", printable(error.what()));
  }
}

}  // namespace blockscale::cli
