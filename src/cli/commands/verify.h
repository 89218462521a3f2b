#pragma once

#include <optional>
#include <string>

#include "cli/report/output.h"

namespace blockscale::cli {

struct VerifyOptions {
  std::string checkpoint;
  std::optional<std::string> against;
  std::string device = "auto";
  bool json = false;
};

ExitStatus verify(const VerifyOptions& options);

}  // namespace blockscale::cli
