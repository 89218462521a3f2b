#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "arch/tma/request.h"
#include "cli/report/output.h"

namespace blockscale::cli {

struct TmaOptions {
  std::string arch = "native";
  std::vector<std::string> shape;
  std::vector<std::string> tile;
  std::vector<std::string> cluster;
  std::string smem_rows;
  std::string smem_cols;
  tma::Request request;  // The members that one flag gives as it is.
  bool json = false;
};

ExitStatus plan_tma(const TmaOptions& options);

}  // namespace blockscale::cli
