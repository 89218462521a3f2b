// Sends rows wherever they were asked for as they come, so that a sweep which is cut short keeps those it finished.
#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "cli/report/csv.h"
#include "cli/report/interrupt.h"
#include "cli/report/progress.h"
#include "cli/report/table.h"

namespace blockscale::cli {

struct Destinations {
  std::string output;  // A .json file, or what the names of the CSV files start with.
  std::string report;
  bool append = false;
  bool table = true;
  bool json = false;  // On standard output, in place of the table.
};

class Recorder {
 public:
  // Fails if a file cannot be written.
  Recorder(const Destinations& destinations, Profile profile, std::span<const Case> cases);

  void set_ceilings(double tflops, double gb_per_s);
  void add(const Row& row);
  // A line on standard error.
  void warn(std::string_view sentence);
  // Returns the whole profile.
  const Profile& finish(std::optional<std::string> error);

 private:
  bool writes_json() const { return destinations_.output.ends_with(".json"); }
  void save_documents();
  void close(std::optional<std::string> error);
  void close_after_signal();

  const Destinations& destinations_;
  Profile profile_;
  Table table_;
  std::map<Operation, CsvFile> csv_files_;
  Progress progress_{"profiling"};
  std::chrono::steady_clock::time_point next_save_;
  bool closed_ = false;
  std::mutex mutex_;  // Between the sweep and the guard's thread.
  std::optional<InterruptGuard> guard_;
};

}  // namespace blockscale::cli
