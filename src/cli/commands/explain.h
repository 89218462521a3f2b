#pragma once

#include <string>

#include "cli/flags/cases.h"
#include "cli/report/output.h"

namespace blockscale::cli {

struct ExplainOptions {
  ProblemFlags problem;
  std::string arch;  // If given, it takes the place of `device`.
  std::string device = "auto";
  bool json = false;
};

ExitStatus explain(const ExplainOptions& options);

}  // namespace blockscale::cli
