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

std::vector<std::string_view> ignored_cutlass_flags() {
  std::vector<std::string_view> names = split(
      // Tiles and schedules.
      "cta_m cta_n cta_k threadblock-shape::m threadblock-shape::n threadblock-shape::k "
      "cluster_m cluster_n cluster_k cluster-shape::m cluster-shape::n cluster-shape::k "
      "cluster_m_fallback cluster_n_fallback cluster_k_fallback "
      "cluster-shape-fallback::m cluster-shape-fallback::n cluster-shape-fallback::k "
      "warps_m warps_n warps_k warp-count::m warp-count::n warp-count::k "
      "inst_m inst_n inst_k instruction-shape::m instruction-shape::n instruction-shape::k "
      "stages threadblock-stages split_k_mode split-k-mode split_k_slices split-k-slices raster_order raster-order "
      "swizzle_size swizzle-size use_pdl use-pdl sm-count "
      // The choice of kernels.
      "accum accumulator-type op_class opcode-class gemm_kind gemm-kind min_cc max_cc minimum-compute-capability "
      "maximum-compute-capability compute-capability enable-best-kernel-for-fixed-shape "
      "enable-kernel-performance-search enable_sm90_mixed_dtype_shuffle_test library-algo-mode library-algos "
      // Data, timing and checks.
      "allocations dist seed initialization initialization-provider initialization-enabled llc-capacity "
      "workspace-count sleep-duration use-cuda-graphs epsilon nonzero-floor save-workspace verification-enabled "
      "verification-providers "
      // Reports.
      "device-info junit-output report-not-run print-kernel-before-running sort-results sort-results-flops-per-byte "
      "sort-results-flops-per-sec",
      ' ');
  std::ranges::sort(names);
  return names;
}

std::string without_colons(std::string_view flag) {
  std::string name(flag);
  std::ranges::replace(name, ':', '.');
  return name;
}

std::string from_cutlass_spelling(std::string_view word, bool is_bench) {
  if (!word.starts_with("--")) return std::string(word);
  std::string_view name = word.substr(0, word.find('='));
  const std::string_view value = word.substr(name.size());
  for (const std::string_view scope : {"--problem-size::", "--epilogue::"}) {
    if (name.starts_with(scope)) return fmt::format("--{}", word.substr(scope.size()));
  }
  if (name == "--function") name = "--operation";
  const bool is_ordinal = value.size() > 1 && value.find_first_not_of("0123456789", 1) == std::string_view::npos;
  if (is_bench && name == "--device" && is_ordinal) name = "--devices";
  return without_colons(name).append(value);
}

std::string_view element_name(Format format) {
  if (is_fp4(format)) return "fe2m1";
  return format == Format::kMxfp8E4m3 ? "fe4m3" : "fe5m2";
}

TensorType read_tensor_type(std::string_view flag, std::string_view text, std::string_view layout,
                            std::string_view runtime_type) {
  const size_t colon = text.find(':');
  std::string_view type = text.substr(0, colon);
  if (!runtime_type.empty() && (type.empty() || type == "*" || type == "f4" || type == "f8")) type = runtime_type;
  if (type == "f4") type = "fe2m1";
  if (type == "f8") type = "fe4m3";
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
