#include "cli/report/table.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "cli/report/output.h"

namespace blockscale::cli {
namespace {

constexpr std::string_view kColumns = "{:<{}} {:>6} {:>9} {:>6} {:>9} {:>8} {:>8} {:>7} {:>11} {:>9} {} {}\n";

std::string title(const Profile& profile) {
  std::string line = profile.device.name;
  if (profile.tflops > 0) {
    line += fmt::format(": measured {} TFLOP/s and {} GB/s", rounded(profile.tflops), rounded(profile.gb_per_s));
  }
  if (profile.cublas_version) line += "; cuBLAS " + *profile.cublas_version;
  for (const auto& [name, text] : profile.tags) line += fmt::format("; {} {}", name, text);
  return printable(line) + "; * marks the selected kernel\n";
}

std::string_view remark(Disposition disposition) {
  if (disposition == Disposition::kIncorrect) return "  MISMATCH";
  return disposition == Disposition::kNotSupported ? "  not supported" : "";
}

}  // namespace

Table::Table(std::span<const Case> cases) : case_width_(std::string_view("case").size()) {
  for (const Case& point : cases) case_width_ = std::max(case_width_, point.label().size());
}

std::string Table::last_row(const Profile& profile) const {
  const Row& row = profile.rows.back();
  const Case& point = *row.point;
  const bool first = profile.rows.size() == 1;
  std::string text = first ? title(profile) : "";
  if (first || profile.rows.rbegin()[1].point->heading() != point.heading()) {
    text += fmt::format("\n{}\n", point.heading());
    text += fmt::format(kColumns, "case", case_width_, "m", "us", "spread", "floor_us", "of_floor", "TFLOP/s", "GB/s",
                        "estimate_us", "rel_error", ' ', "kernel");
  }
  const auto cell = [](bool is_known, const std::string& figure) { return is_known ? figure : "-"; };
  const bool timed = row.was_timed();
  return text +
         fmt::format(kColumns, point.label(), case_width_, point.size.m, cell(timed, rounded(row.us())),
                     cell(timed, fmt::format("{:.1f}%", 100 * row.outcome.timing.spread)),
                     cell(timed, rounded(row.floor.us())), cell(timed, fmt::format("{:.1f}%", 100 * row.floor_share())),
                     cell(timed && row.cost.flops > 0, rounded(row.tflops())), cell(timed, rounded(row.gb_per_s())),
                     cell(row.estimate_us.has_value(), rounded(row.estimate_us.value_or(0))),
                     cell(row.was_checked(), fmt::format("{:.1e}", row.outcome.rel_error)), row.selected ? '*' : ' ',
                     printable(row.name()).append(remark(row.disposition)));
}

std::string rounded(double value) {
  int decimals = 0;
  while (decimals < 6 && value < std::pow(10.0, 3 - decimals)) ++decimals;
  return fmt::format("{:.{}f}", value, decimals > 1 ? decimals - 1 : decimals);
}

}  // namespace blockscale::cli
