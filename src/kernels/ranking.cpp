#include "kernels/ranking.h"

#include <algorithm>
#include <cmath>

#include "base/environment.h"
#include "kernels/calibration.h"

namespace blockscale {
namespace {

// One packing serves every batch size, so a set counts with the geometric mean of its best estimates over a range.
std::pair<Tier, double> rank_of(const KernelSet& set, Problem problem, const Device& device) {
  Tier tier = Tier::kTuned;
  double log_sum = 0;
  for (const int64_t m : {1, 16, 256, 4096}) {
    problem.m = m;
    const Estimate best = estimate_of(fastest(set.kernels, problem, device), problem, device);
    tier = std::max(tier, best.tier);
    if (best.us) log_sum += std::log(*best.us);
  }
  return {tier, log_sum};
}

}  // namespace

Estimate estimate_of(const Kernel& kernel, const Problem& problem, const Device& device) {
  const Estimate estimate{kernel.tier == Tier::kPortable && !device.rates.fitted ? Tier::kTuned : kernel.tier};
  if (kernel.estimate_us == nullptr) return estimate;
  const CostRates* const own = calibration_of(device).rates_of(kernel, problem);
  if (own == nullptr || all_plans_are_batch_invariant()) return {estimate.tier, kernel.estimate_us(problem, device)};
  Device calibrated = device;
  calibrated.rates = *own;
  return {estimate.tier, kernel.estimate_us(problem, calibrated)};
}

const Kernel& fastest(std::span<const Kernel* const> kernels, const Problem& problem, const Device& device) {
  const Kernel* best = kernels.front();
  Estimate least = estimate_of(*best, problem, device);
  for (const Kernel* kernel : kernels.subspan(1)) {
    const Estimate estimate = estimate_of(*kernel, problem, device);
    if (estimate < least) {
      best = kernel;
      least = estimate;
    }
  }
  return *best;
}

std::vector<KernelSet> ranked_kernel_sets(std::span<const Kernel* const> kernels, const Problem& problem,
                                          const Device& device, bool batch_invariant) {
  std::vector<KernelSet> sets;
  for (const Kernel* kernel : kernels) {
    const std::string_view own_order = kernel->sum_order.empty() ? kernel->name : kernel->sum_order;
    const std::string_view order = batch_invariant ? own_order : "";
    auto set = std::ranges::find_if(
        sets, [&](const KernelSet& one) { return one.packing == kernel->packing && one.sum_order == order; });
    if (set == sets.end()) set = sets.insert(set, {kernel->packing, order, {}});
    set->kernels.push_back(kernel);
  }
  // The choice of a set decides a batch-invariant plan's bits, and a layout that ranks may broadcast to each other. So
  // no measurement of this machine may sway it.
  const Device ranking_device = without_calibration(device);
  std::ranges::stable_sort(sets, {}, [&](const KernelSet& set) { return rank_of(set, problem, ranking_device); });
  return sets;
}

const Kernel& preferred(std::span<const Kernel* const> kernels, const Problem& problem, const Device& device) {
  if (!has_packed_weights(problem.op)) return fastest(kernels, problem, device);
  const std::vector<KernelSet> sets = ranked_kernel_sets(kernels, problem, device, all_plans_are_batch_invariant());
  return fastest(sets.front().kernels, problem, device);
}

bool all_plans_are_batch_invariant() { return is_switched_on("BLOCKSCALE_BATCH_INVARIANT"); }

}  // namespace blockscale
