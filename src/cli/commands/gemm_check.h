// Runs each matrix of a weight as a GEMM, against the reference.
#pragma once

#include <optional>
#include <string>

#include "checkpoint/model/weight.h"
#include "harness/layer_check.h"

namespace blockscale::cli {

// Keeps the worse of each figure.
void add_to(std::optional<LayerCheck>& total, const LayerCheck& check);

// Empty if the weight has no values. `device_flag` is --device.
std::optional<LayerCheck> check_as_gemms(const Weight& weight, const std::string& device_flag);

}  // namespace blockscale::cli
