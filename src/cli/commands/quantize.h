#pragma once

#include <optional>

#include "cli/commands/conversion.h"
#include "cli/report/output.h"

namespace blockscale::cli {

struct QuantizeOptions : ConversionOptions {
  Format format = Format::kNvfp4;
  std::optional<Dialect> dialect;
  bool search_scales = false;
};

ExitStatus quantize(const QuantizeOptions& options);

}  // namespace blockscale::cli
