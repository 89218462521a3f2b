// The sweep as lines on a terminal.
#pragma once

#include <span>
#include <string>

#include "cli/report/row.h"

namespace blockscale::cli {

class Table {
 public:
  explicit Table(std::span<const Case> cases);

  // The profile's last row, after whatever headings it needs.
  std::string last_row(const Profile& profile) const;

 private:
  size_t case_width_;
};

// Three or four digits, and no exponent.
std::string rounded(double value);

}  // namespace blockscale::cli
