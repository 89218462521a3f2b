// Times the kernels of a GPU that has not been measured, and fits each one's rates (kernels/calibration.h).
#pragma once

#include <functional>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "kernels/calls.h"

namespace blockscale {

// A kernel that had passed its first-use test was wrong, or faulted, at a real model's size.
struct KernelFailure : Error {
  KernelFailure(const Error& error, std::string_view name) : Error(error), kernel(name) {}
  std::string_view kernel;
};

// The problems of each contest, in rising sizes. The contests that most users meet come first.
std::vector<std::vector<Problem>> calibration_problems(const Device& gpu);

// Calls keep(record) after each contest, so that the caller can stop at any time. A record has the GPU's `floors`, and
// all `times` and `rates` so far. Fails if other work shares the GPU, or if two kernels disagree.
void calibrate(const Device& gpu, const std::function<void(const Json&)>& keep);

}  // namespace blockscale
