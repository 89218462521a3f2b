// Fits Hopper's cost models to timed calls, and says how well they choose.
#pragma once

#include <span>
#include <string>

#include "fit/samples.h"
#include "kernels/calibration.h"
#include "kernels/sm90/costs.h"

namespace blockscale::fit {

// Starts from the build's own constants.
sm90::Costs fitted_costs(std::span<const Run> runs);

// The text of costs.h, with these values.
std::string with_values(const std::string& header, const sm90::Costs& costs);

// As a GPU's first use would fit each kernel's rates to these times, starting from the run's device's.
Calibration calibration_from(const Run& run);

// The time of the sample with the least estimate over that of the fastest, among those of each problem.
struct Regret {
  int64_t problems = 0;
  double mean = 1;  // It is geometric.
  double worst = 1;
  Sample chosen;  // These two are of the worst problem.
  Sample fastest;
};

Regret regret_of(const Run& run, const sm90::Costs& costs);

}  // namespace blockscale::fit
