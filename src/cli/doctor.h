#pragma once

#include <string>

#include "cli/output.h"

namespace blockscale::cli {

struct DoctorOptions {
  std::string arch;  // Also say what would run on that architecture, present or not.
  bool json = false;
};

ExitStatus doctor(const DoctorOptions& options);

}  // namespace blockscale::cli
