// Runs every expert of a layer once, against the reference.
#pragma once

#include <string>
#include <string_view>

#include "checkpoint/layer.h"

namespace blockscale::cli {

struct LayerCheck {
  std::string device;
  double rel_error = 0;  // The worst of the batches.
  bool matches = true;
  bool is_finite = true;
};

LayerCheck check_every_expert(const Layer& layer, std::string_view device_flag);

}  // namespace blockscale::cli
