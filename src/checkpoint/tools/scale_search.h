// Tries the scales around the one that a block's largest value asks for, and keeps the one with the least error.
#pragma once

#include "checkpoint/tools/squared_error.h"
#include "ops/quantize.h"

namespace blockscale {

struct SearchErrors {
  SquaredError before;
  SquaredError after;

  SearchErrors& operator+=(const SearchErrors& other) {
    before += other.before;
    after += other.after;
    return *this;
  }
};

// `done` has been quantized on the CPU from finite values, with no strides and linear scales. Its codes and scales are
// improved in place. The result does not depend on the number of threads.
SearchErrors search_scales(const QuantizeArgs& done);

// Checks that the call is such a one, and then makes it and searches.
void quantize_searching(const QuantizeArgs& args);

}  // namespace blockscale
