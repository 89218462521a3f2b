// What quantize and dequantize share: where the output goes, and the report.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "checkpoint/tools/model_writer.h"

namespace blockscale::cli {

struct ConversionOptions {
  std::string input;
  std::string output;
  int64_t shard_bytes = Destination{}.shard_bytes;
  bool json = false;
};

struct Conversion {
  const NewModel& model;
  std::string target;  // "nvfp4 (modelopt)"
  int64_t converted = 0;
  int64_t copied = 0;
  std::function<Json::Object()> details;  // For the JSON report, once the model is written.
};

void write_and_report(const ConversionOptions& options, const Checkpoint& source, const Conversion& conversion);

}  // namespace blockscale::cli
