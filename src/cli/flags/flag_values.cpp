#include "cli/flags/flag_values.h"

#include <cerrno>
#include <charconv>
#include <cmath>
#include <fstream>
#include <system_error>

#include "base/random.h"
#include "base/text.h"
#include "cli/flags/usage.h"

namespace blockscale::cli {
namespace {

// rand:COUNT:LEAST:MOST[:MULTIPLE], or randlg2 with the two limits as exponents of two. The draws are seeded.
void append_draws(std::string_view flag, std::span<const std::string_view> parts, int64_t lowest, int64_t highest,
                  std::vector<int64_t>& values) {
  if (parts.size() != 4 && parts.size() != 5)
    misuse("{}: {} is followed by COUNT:LEAST:MOST[:MULTIPLE]", flag, parts[0]);
  const bool logarithmic = parts[0] == "randlg2";
  const int64_t count = read_integer(fmt::format("the count of {}", flag), parts[1], 1, kMaxCases - std::ssize(values));
  const int64_t limit = logarithmic ? std::ilogb(highest) : highest;
  const int64_t least = read_integer(flag, parts[2], logarithmic ? 0 : lowest, limit);
  const int64_t most = read_integer(flag, parts[3], least, limit);
  const int64_t multiple =
      parts.size() == 5 ? read_integer(fmt::format("the multiple of {}", flag), parts[4], 1, highest) : 1;
  Random random(std::hash<std::string_view>{}(flag));
  for (int64_t index = 0; index < count; ++index) {
    const double draw = static_cast<double>(least) + random.uniform() * static_cast<double>(most - least);
    const int64_t value = std::llround(logarithmic ? std::exp2(draw) : draw);
    values.push_back(std::max(value / multiple * multiple, multiple));
  }
}

void append_range(std::string_view flag, std::string_view word, int64_t lowest, int64_t highest,
                  std::vector<int64_t>& values) {
  const std::vector<std::string_view> parts = split(word, ':');
  if (parts[0] == "rand" || parts[0] == "randlg2") return append_draws(flag, parts, lowest, highest, values);
  if (parts.size() > 3) misuse("{}: '{}' is not N, FIRST:LAST, FIRST:LAST:STEP or FIRST:LAST:xFACTOR", flag, word);
  const int64_t first = read_integer(flag, parts[0], lowest, highest);
  const int64_t last = parts.size() > 1 ? read_integer(flag, parts[1], lowest, highest) : first;
  if (last < first) misuse("{}: the range {} ends before it starts", flag, word);
  const bool multiplies = parts.size() == 3 && parts[2].starts_with('x');
  const int64_t step = parts.size() < 3
                           ? 1
                           : read_integer(fmt::format("the step of {}", flag), parts[2].substr(multiplies ? 1 : 0),
                                          multiplies ? 2 : 1, highest);
  for (int64_t value = first; value <= last; value = multiplies ? value * step : value + step) {
    if (std::ssize(values) == kMaxCases) misuse("{} has more values than the limit of {}", flag, kMaxCases);
    values.push_back(value);
  }
}

}  // namespace

int64_t read_integer(std::string_view flag, std::string_view text, int64_t lowest, int64_t highest) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc::invalid_argument || end != text.data() + text.size()) {
    misuse("{}: '{}' is not a whole number", flag, text);
  }
  if (error != std::errc() || value < lowest || value > highest) {
    misuse("{} is {}, but must be from {} to the limit of {}", flag, text, lowest, highest);
  }
  return value;
}

std::vector<int64_t> read_integers(std::string_view flag, std::span<const std::string> words, int64_t lowest,
                                   int64_t highest) {
  std::vector<int64_t> values;
  for (const std::string& word : words) append_range(flag, word, lowest, highest, values);
  return values;
}

std::vector<float> read_floats(std::string_view flag, std::span<const std::string> words) {
  std::vector<float> values;
  for (const std::string& word : words) {
    float value = 0;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    if (error != std::errc() || end != word.data() + word.size() || !std::isfinite(value)) {
      misuse("{}: '{}' is not a finite number", flag, word);
    }
    values.push_back(value);
  }
  return values;
}

std::vector<std::string> read_lines(const std::string& path) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  constexpr const char* kSpaces = " \t\r";
  std::ifstream file(path);
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("\xFF\xFE")) fail(Status::kBadFile, "{}: is UTF-16; save it as UTF-8", path);
    if (line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
    line = line.substr(0, line.find('#'));
    line.erase(line.find_last_not_of(kSpaces) + 1).erase(0, line.find_first_not_of(kSpaces));
    if (!line.empty()) lines.push_back(line);
  }
  if (!file.eof()) fail(Status::kIo, "cannot read {}: {}", path, std::generic_category().message(errno));
  if (lines.empty()) fail(Status::kBadFile, "{}: lists nothing", path);
  return lines;
}

}  // namespace blockscale::cli
