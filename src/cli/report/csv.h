// Rows as CSV, with cutlass_profiler's main columns and units.
#pragma once

#include <filesystem>
#include <fstream>

#include "cli/report/row.h"

namespace blockscale::cli {

// The file is left alone until the first row. Each row is flushed, so that a kill loses none.
class CsvFile {
 public:
  // Fails if the file cannot be written, or is to be appended to and has other columns.
  CsvFile(std::filesystem::path path, bool append, const Profile& profile);

  const std::filesystem::path& path() const { return path_; }
  bool has_rows() const { return file_.is_open(); }
  void write(const Profile& profile, const Row& row);

 private:
  std::filesystem::path path_;
  std::ios::openmode mode_ = std::ios::trunc;
  std::string preamble_;  // What must come before the first row.
  std::ofstream file_;
};

}  // namespace blockscale::cli
