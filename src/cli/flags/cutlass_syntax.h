// How cutlass_profiler's users write flags, types and sizes.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/flags/cases.h"

namespace blockscale::cli {

// The names of that tool's flags that tune or select its own kernels, or its own ways of seeding and checking.
std::vector<std::string_view> ignored_cutlass_flags();

// CLI11 cannot have a colon in a flag's name, so each becomes a dot.
std::string without_colons(std::string_view flag);

// Rewrites a word of the command line that is that tool's name for one of our flags.
std::string from_cutlass_spelling(std::string_view word, bool is_bench);

// The value of --A, --B, --C or --D. It says nothing if it is empty, `*` or `void`.
struct TensorType {
  std::optional<DType> dtype;
  std::optional<Format> format;  // FP4 is taken for NVFP4.
};

// TYPE[:LAYOUT]. Each tensor has the one `layout`, "row" or "column". The `runtime_type` settles a type that is left
// open, or that gives only a width, as f4 and f8 do.
TensorType read_tensor_type(std::string_view flag, std::string_view text, std::string_view layout,
                            std::string_view runtime_type = {});

// "fe2m1"
std::string_view element_name(Format format);

// That tool has no flag for the format, which is chosen by kernel name instead: "*ue4m3xe2m1*". Nothing for a glob that
// names none.
std::optional<FormatPair> formats_in_glob(std::string_view glob);

// "[1024x1024x128][16x8x8]", or one MxNxK without brackets.
std::vector<ProductSize> read_problem_sizes(std::string_view flag, std::string_view text);

}  // namespace blockscale::cli
