#pragma once

#include "cli/report/output.h"

namespace blockscale::cli {

struct ModelsOptions {
  bool json = false;
};

ExitStatus models(const ModelsOptions& options);

}  // namespace blockscale::cli
