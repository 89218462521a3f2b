#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/tools/weight_quantizer.h"

namespace blockscale {

struct QuantizeRequest {
  Format format = Format::kNvfp4;
  std::optional<Dialect> dialect;   // By default, one that no common loader misreads.
  SearchErrors* search = nullptr;   // As in Quantization.
  std::vector<std::string> ignore;  // A module is left alone if one of these globs matches its name, or a parent's.
  bool experts_only = false;
};

struct QuantizedModel {
  NewModel model;  // Its pieces read from the checkpoint.
  Dialect dialect = Dialect::kModelOpt;
  int64_t weights = 0;
  int64_t copied = 0;
  // Weights that are copied only because K is no multiple of the block. A layer's experts are all here or none is.
  std::vector<std::string> skipped;
  std::vector<std::string> skipped_experts;  // The modules that hold those experts.
  std::optional<std::string> warning;        // These two are as in QuantizationConfig.
  std::optional<std::string> note;
};

// Quantizes the modules that plan_quantization chooses, with the arithmetic and the names of the dialect's own
// producer. Stacked experts come out one by one, but for gpt-oss's dialect. Fails on experts that it cannot take apart.
QuantizedModel quantize_model(const Checkpoint& checkpoint, const QuantizeRequest& request);

}  // namespace blockscale
