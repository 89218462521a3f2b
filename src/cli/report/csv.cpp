#include "cli/report/csv.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <fstream>

#include "base/atomic_file.h"
#include "base/error.h"
#include "cli/flags/cutlass_syntax.h"
#include "cli/report/locked_file.h"
#include "cli/report/output.h"

namespace blockscale::cli {
namespace {

bool is_number(std::string_view text) {
  double value = 0;
  return std::from_chars(text.data(), text.data() + text.size(), value).ptr == text.data() + text.size();
}

// A spreadsheet would run text that starts like a formula, so that gets an apostrophe.
std::string field(std::string_view raw) {
  std::string text = printable(raw);
  const size_t start = text.find_first_not_of(' ');
  if (start != std::string::npos && std::string_view("=+-@").find(text[start]) != std::string_view::npos &&
      !is_number(text)) {
    text.insert(0, "'");
  }
  if (text.find_first_of(",\";") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

// That tool counts a multiply and an add for each element of a GEMM's output too.
double counted_flops(const Row& row) {
  double flops = row.cost.flops;
  if (!is_gemm(row.point->operation)) return flops;
  for (const ProductSize& size : row.point->products()) flops += 2 * static_cast<double>(size.m * size.n);
  return flops;
}

std::vector<Tag> columns_of(const Profile& profile, const Row& row) {
  const Case& point = *row.point;
  const Problem& problem = point.problem;
  const bool gemm = is_gemm(point.operation);
  const bool checked = row.was_checked();
  const bool timed = row.was_timed();
  const auto cell = [](bool is_known, const auto& value) { return is_known ? fmt::format("{}", value) : ""; };
  const auto figure = [](bool is_known, double value) { return is_known ? fmt::format("{:.6g}", value) : ""; };
  const std::string plain = fmt::format("{}:row", name_of(problem.dtype));
  std::string sizes;
  for (const auto [m, n, k] : point.ragged_sizes) sizes += fmt::format("[{}x{}x{}]", m, n, k);
  const double flops = counted_flops(row);

  std::vector<Tag> columns = profile.tags;
  columns.insert(columns.end(),
                 {{"Problem", cell(true, row.case_number)},
                  {"Provider", cell(true, row.provider())},
                  {"OperationKind", cell(true, name_of(point.operation))},
                  {"Operation", row.name()},
                  {"Disposition", cell(true, name_of(row.disposition))},
                  {"Status", row.disposition == Disposition::kNotSupported ? "not_supported" : "success"},
                  {"m", cell(true, point.size.m)},
                  {"n", cell(point.size.n > 0, point.size.n)},
                  {"k", cell(point.size.k > 0, point.size.k)},
                  {"num_groups", cell(true, gemm ? point.groups : problem.groups)},
                  {"A", cell(gemm, point.a_format ? fmt::format("{}:row", element_name(*point.a_format)) : plain)},
                  {"B", cell(gemm, fmt::format("{}:column", element_name(problem.format)))},
                  {"C", cell(gemm, plain)},
                  {"D", cell(gemm, plain)},
                  {"alpha", cell(gemm, point.alpha)},
                  {"beta", cell(gemm, point.beta)},
                  {"problem-sizes", sizes},
                  {"case", point.label()},
                  {"format", cell(!point.formats().empty(), name_of(problem.format))},
                  {"activations", cell(true, point.input_type())},
                  {"routing", cell(point.operation == Operation::kMoe, name_of(point.skew))},
                  {"Device", profile.device.name},
                  {"Selected", cell(true, row.selected)},
                  {"RelError", figure(checked, row.outcome.rel_error)},
                  {"Iterations", cell(timed, row.outcome.timing.calls)},
                  {"Spread", figure(timed, row.outcome.timing.spread)},
                  {"Floor", figure(timed, row.floor.us() / 1e3)},
                  {"FloorShare", figure(timed, row.floor_share())},
                  {"Bytes", cell(checked, row.cost.bytes)},
                  {"Flops", cell(checked, static_cast<int64_t>(flops))},
                  {"Flops/Byte", cell(checked, static_cast<int64_t>(flops) / std::max<int64_t>(row.cost.bytes, 1))},
                  {"Runtime", figure(timed, row.us() / 1e3)},
                  {"GB/s", figure(timed, row.gb_per_s() * 1e9 / 0x1p30)},
                  {"GFLOPs", figure(timed, flops / row.us() / 1e3)}});
  return columns;
}

std::string line_of(const std::vector<Tag>& columns, std::string Tag::* part) {
  std::vector<std::string> fields;
  for (const Tag& column : columns) fields.push_back(field(column.*part));
  return fmt::format("{}", fmt::join(fields, ","));
}

}  // namespace

CsvFile::CsvFile(std::filesystem::path path, bool append, const Profile& profile)
    : path_(std::move(path)), append_(append) {
  [[maybe_unused]] const AtomicFile writable(path_);
  const Case any;
  header_ = line_of(columns_of(profile, {.point = &any}), &Tag::first);
  if (!append || !std::filesystem::exists(path_)) return;
  const LockedFile file(path_);
  preamble();
}

std::string CsvFile::preamble() const {
  std::ifstream existing(path_);
  std::string found;
  if (!std::getline(existing, found)) return header_ + '\n';
  if (found.ends_with('\r')) found.pop_back();
  if (found != header_ && found != "\xEF\xBB\xBF" + header_) {
    fail(Status::kBadFile, "cannot append to {}: it has other columns; give the same --tags, or another --output",
         path_.string());
  }
  existing.clear();
  return existing.seekg(-1, std::ios::end).get() == '\n' ? "" : "\n";
}

void CsvFile::write(const Profile& profile, const Row& row) {
  const std::string line = line_of(columns_of(profile, row), &Tag::second) + '\n';
  if (append_ || has_rows_) {
    const LockedFile file(path_);
    file.append(preamble() + line);
  } else {
    write_file(path_, header_ + '\n' + line);
  }
  has_rows_ = true;
}

}  // namespace blockscale::cli
