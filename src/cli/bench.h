#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cli/output.h"
#include "formats/activations.h"

namespace blockscale::cli {

struct BenchOptions {
  std::string operation;
  std::vector<std::string> models{"gpt-oss-120b", "gpt-oss-20b", "qwen3-30b", "dsv3-tp8"};
  std::vector<int64_t> tokens;       // If empty, a sweep that suits the device.
  std::vector<std::string> kernels;  // Globs. If empty, only the kernel that is selected.
  std::string routing = "uniform";
  std::string dtype = "bf16";
  Activations activations = Activations::kAsGiven;
  std::string device = "auto";
  bool json = false;
};

ExitStatus bench(const BenchOptions& options);

}  // namespace blockscale::cli
