#include "cli/flags/cutlass_syntax.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/limits.h"
#include "base/text.h"
#include "cli/flags/flag_values.h"
#include "cli/flags/usage.h"

namespace blockscale::cli {
namespace {

// The scale's type, x, and the element's.
constexpr std::array<std::pair<std::string_view, Format>, 7> kKernelNameParts{{{"ue4m3xe2m1", Format::kNvfp4},
                                                                               {"ue4m3xf4", Format::kNvfp4},
                                                                               {"ue8m0xe2m1", Format::kMxfp4},
                                                                               {"ue8m0xf4", Format::kMxfp4},
                                                                               {"ue8m0xe4m3", Format::kMxfp8E4m3},
                                                                               {"ue8m0xf8", Format::kMxfp8E4m3},
                                                                               {"ue8m0xe5m2", Format::kMxfp8E5m2}}};

}  // namespace

std::string_view element_name(Format format) {
  if (is_fp4(format)) return "fe2m1";
  return format == Format::kMxfp8E4m3 ? "fe4m3" : "fe5m2";
}

TensorType read_tensor_type(std::string_view flag, std::string_view text, std::string_view layout) {
  const size_t colon = text.find(':');
  const std::string_view type = text.substr(0, colon);
  const std::string_view order = colon == std::string_view::npos ? "*" : text.substr(colon + 1);
  const bool is_row = layout == "row";
  if (order != "*" && order != layout && order != (is_row ? "t" : "n") && (is_row || order != "col")) {
    misuse("{}={}: the only layout is {}, since A and B have their blocks along K and the output is in rows", flag,
           text, layout);
  }
  if (type.empty() || type == "*" || type == "void") return {};
  for (const DType dtype : {DType::kBf16, DType::kF16, DType::kF32}) {
    if (type == name_of(dtype)) return {.dtype = dtype};
  }
  for (const Format format : kFormats) {
    if (type == element_name(format) || type == element_name(format).substr(1)) return {.format = format};
  }
  misuse("{}: '{}' is not fe2m1, fe4m3, fe5m2, bf16, f16, f32, void or *", flag, type);
}

std::optional<FormatPair> formats_in_glob(std::string_view glob) {
  std::vector<Format> named;
  for (; !glob.empty(); glob.remove_prefix(1)) {
    for (const auto& [part, format] : kKernelNameParts) {
      if (glob.starts_with(part)) named.push_back(format);
    }
  }
  if (named.empty()) return std::nullopt;
  return FormatPair{named.front(), named.size() > 1 ? named[1] : named.front()};
}

std::vector<ProductSize> read_problem_sizes(std::string_view flag, std::string_view text) {
  std::string_view rest = text;
  std::vector<ProductSize> sizes;
  do {
    const bool bracketed = rest.starts_with('[');
    const size_t end = bracketed ? rest.find(']') : rest.size();
    const std::vector<std::string_view> parts = split(bracketed ? rest.substr(1, end - 1) : rest, 'x');
    if (end == std::string_view::npos || parts.size() != 3) misuse("{}: '{}' is not [MxNxK][MxNxK]...", flag, text);
    sizes.push_back({read_integer(fmt::format("an M of {}", flag), parts[0], 0, kMaxTokens),
                     read_integer(fmt::format("an N of {}", flag), parts[1], 0, kMaxDimension),
                     read_integer(fmt::format("a K of {}", flag), parts[2], 1, kMaxDimension)});
    rest.remove_prefix(std::min(end + 1, rest.size()));
  } while (!rest.empty());
  return sizes;
}

}  // namespace blockscale::cli
