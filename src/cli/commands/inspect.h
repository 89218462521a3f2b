#pragma once

#include <string>

#include "cli/report/output.h"

namespace blockscale::cli {

struct InspectOptions {
  std::string checkpoint;
  bool json = false;
};

ExitStatus inspect(const InspectOptions& options);

}  // namespace blockscale::cli
