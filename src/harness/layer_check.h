// Runs every expert of a layer once, against the reference.
#pragma once

#include <string>

#include "arch/device.h"
#include "checkpoint/model/layer.h"

namespace blockscale {

struct LayerCheck {
  std::string device;
  double rel_error = 0;  // The worst of the batches.
  bool matches = true;
  bool is_finite = true;
};

LayerCheck check_every_expert(const Layer& layer, const Device& device);

}  // namespace blockscale
