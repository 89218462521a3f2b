// Small seeded problems through every kernel that a device can run, against the reference.
// Those that need a first-use test are left to the command, which keeps them out of this process.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "arch/device.h"

namespace blockscale {

struct SelfTest {
  int64_t passed = 0;                 // Combinations of operation, kernel, format and activation type.
  std::vector<std::string> failures;  // A sentence for each of the others.
};

SelfTest self_test(const Device& device);

}  // namespace blockscale
