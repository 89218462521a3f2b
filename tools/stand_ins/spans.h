// A launch's span is the cycles of its slowest CTA, from the end of the kernel before it.
#pragma once

#include <cstdint>

namespace blockscale::stand_ins {

// In device memory. Plain arrays, since it is indexed on the GPU.
struct SpanLog {
  static constexpr int kMostCtas = 144;
  static constexpr int kKept = 16;  // The last launches. One more place is cleared for the next.

  uint32_t launches[kMostCtas];
  uint32_t starts[kMostCtas];
  uint32_t spans[kKept + 1];
};

// Each file of kernels has a log of its own.
bool register_log(const SpanLog& symbol) noexcept;

void clear_spans();
// The mean of the last launches since then, which must all have been of one file.
double mean_span();

}  // namespace blockscale::stand_ins
