// A small seeded layer through every MoE kernel that a device can run, against the float64 reference.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "arch/device.h"

namespace blockscale::cli {

struct SelfTest {
  int64_t passed = 0;                 // Combinations of kernel, format and activation type.
  std::vector<std::string> failures;  // A sentence for each of the others.
};

SelfTest self_test(const Device& device);

}  // namespace blockscale::cli
