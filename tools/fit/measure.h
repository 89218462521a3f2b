#pragma once

#include <span>
#include <string_view>

#include "fit/samples.h"

namespace blockscale::fit {

// Times, on GPU 0, each kernel whose name starts with `prefix`, and prints the run. With `other_cuts` it also times
// those cuts of a dense GEMM that are estimated nearly as fast as a kernel's own. Fails if two kernels disagree.
void measure(std::span<const Problem> problems, std::string_view prefix, int other_cuts);

}  // namespace blockscale::fit
