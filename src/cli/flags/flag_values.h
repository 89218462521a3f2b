// The numbers and lists that flags hold. What cannot be read is a UsageError that names the flag.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace blockscale::cli {

inline constexpr int64_t kMaxCases = 100'000;

// Decimal, and from `lowest` to `highest`.
int64_t read_integer(std::string_view flag, std::string_view text, int64_t lowest, int64_t highest);

// Each word is N, FIRST:LAST, FIRST:LAST:STEP or FIRST:LAST:xFACTOR. A range includes its end. cutlass_profiler's
// rand and randlg2 are understood too.
std::vector<int64_t> read_integers(std::string_view flag, std::span<const std::string> words, int64_t lowest,
                                   int64_t highest);

// Finite ones.
std::vector<float> read_floats(std::string_view flag, std::span<const std::string> words);

// A text file's lines, without blank ones, # comments, surrounding spaces or a byte order mark.
std::vector<std::string> read_lines(const std::string& path);

}  // namespace blockscale::cli
