#pragma once

#include "cli/commands/conversion.h"
#include "cli/report/output.h"

namespace blockscale::cli {

struct DequantizeOptions : ConversionOptions {
  DType dtype = DType::kBf16;
};

ExitStatus dequantize(const DequantizeOptions& options);

}  // namespace blockscale::cli
