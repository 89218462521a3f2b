// Rows as CSV, with cutlass_profiler's main columns and units.
#pragma once

#include <filesystem>
#include <string>

#include "cli/report/row.h"

namespace blockscale::cli {

// The file is left alone until the first row. Each row is added whole or not at all, and under a lock, so that several
// sweeps can append to one file.
class CsvFile {
 public:
  // Fails if the file cannot be written, or is to be appended to and has other columns.
  CsvFile(std::filesystem::path path, bool append, const Profile& profile);

  const std::filesystem::path& path() const { return path_; }
  bool has_rows() const { return has_rows_; }
  void write(const Profile& profile, const Row& row);

 private:
  // Returns what must come before a row that is added to the file as it is now.
  std::string preamble() const;

  std::filesystem::path path_;
  bool append_;
  std::string header_;
  bool has_rows_ = false;
};

}  // namespace blockscale::cli
