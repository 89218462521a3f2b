// Timed calls of the kernels, and the problems that they are timed on. Both are kept as lines of JSON.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

#include "base/json.h"
#include "kernels/calls.h"

namespace blockscale::fit {

struct Sample {
  Problem problem;
  std::string kernel;
  Tuning cut;  // It is empty where the kernel chose its own.
  double us = 0;
};

// One card's samples. `device` has what the cost models know of it.
struct Run {
  Device device;
  std::vector<Sample> samples;
};

// GEMMs and layers of every size that models have, in equal numbers.
std::vector<Problem> seeded_problems(uint64_t seed, int64_t count);

Json to_json(const Problem& problem);
Json to_json(const Device& device);
Json to_json(const Sample& sample);

std::vector<Problem> read_problems(std::istream& lines);
// The first line is the device.
Run read_run(const std::string& path);

}  // namespace blockscale::fit
