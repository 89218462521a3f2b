// How cutlass_profiler's users write types and sizes.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "cli/flags/cases.h"

namespace blockscale::cli {

// The value of --A, --B, --C or --D. It says nothing if it is empty, `*` or `void`.
struct TensorType {
  std::optional<DType> dtype;
  std::optional<Format> format;  // FP4 is taken for NVFP4.
};

// TYPE[:LAYOUT]. Each tensor has the one `layout`, "row" or "column".
TensorType read_tensor_type(std::string_view flag, std::string_view text, std::string_view layout);

// "fe2m1"
std::string_view element_name(Format format);

// That tool has no flag for the format, which is chosen by kernel name instead: "*ue4m3xe2m1*". Nothing for a glob that
// names none.
std::optional<FormatPair> formats_in_glob(std::string_view glob);

// "[1024x1024x128][16x8x8]", or one MxNxK without brackets.
std::vector<ProductSize> read_problem_sizes(std::string_view flag, std::string_view text);

}  // namespace blockscale::cli
