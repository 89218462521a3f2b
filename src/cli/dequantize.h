#pragma once

#include "cli/conversion.h"
#include "cli/output.h"

namespace blockscale::cli {

struct DequantizeOptions : ConversionOptions {
  DType dtype = DType::kBf16;
};

ExitStatus dequantize(const DequantizeOptions& options);

}  // namespace blockscale::cli
