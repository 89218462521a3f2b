#pragma once

#include <string>
#include <vector>

#include "cli/commands/first_use_test.h"

namespace blockscale::cli {

struct DoctorOptions {
  std::string arch;                  // Also say what would run on that architecture, present or not.
  std::string prove;                 // A GPU: do nothing but what its first use still needs.
  std::vector<std::string> kernels;  // With `prove`: test these, whatever their result was.
  double time_limit_seconds = kUsualTimeLimitSeconds;
  bool as_child = false;
  bool json = false;
};

ExitStatus doctor(const DoctorOptions& options);

}  // namespace blockscale::cli
