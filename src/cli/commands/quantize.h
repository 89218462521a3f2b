#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands/conversion.h"
#include "cli/report/output.h"

namespace blockscale::cli {

struct QuantizeOptions : ConversionOptions {
  Format format = Format::kNvfp4;
  std::optional<Dialect> dialect;
  bool search_scales = false;
  std::vector<std::string> ignore;
  bool experts_only = false;
};

ExitStatus quantize(const QuantizeOptions& options);

}  // namespace blockscale::cli
