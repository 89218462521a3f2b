#include "fit/measure.h"

#include <map>

#include "base/error.h"
#include "harness/quick_timer.h"
#include "kernels/registry.h"
#include "kernels/sm90/gemm_planner.h"

namespace blockscale::fit {
namespace {

// A kernel's own cut, and then the `count` next best by its estimate. Those that it ignores give the same estimate.
std::vector<Tuning> cuts_of(const Kernel& kernel, const Problem& problem, Device device, int count) {
  constexpr double kMostSlowdown = 1.3;
  const double own_us = kernel.estimate_us(problem, device);
  std::map<double, Tuning> by_estimate;
  for (int64_t tiles = 1; problem.op == Op::kGemm && count > 0 && tiles <= ceil_div(problem.m, 8); ++tiles) {
    for (const int32_t ctas : {1, 2, 3, 4, 5, 6, 7, 8, sm90::gemm::kStreamK}) {
      device.tuning = {.tile_slots = static_cast<int32_t>(ceil_div(problem.m, tiles)), .cluster_ctas = ctas};
      const double us = kernel.estimate_us(problem, device);
      if (us >= own_us && us < kMostSlowdown * own_us) by_estimate.emplace(us, device.tuning);
    }
  }
  // The first is its own, by name, so that the sample keeps its meaning under other constants.
  std::vector<Tuning> cuts;
  for (const auto& [us, cut] : by_estimate) {
    if (std::ssize(cuts) <= count) cuts.push_back(cut);
  }
  return cuts.empty() ? std::vector<Tuning>(1) : cuts;
}

}  // namespace

void measure(std::span<const Problem> problems, std::string_view prefix, int other_cuts) {
  constexpr double kHopeless = 2.5;  // A kernel that is estimated this much slower than another is not timed.
  const Device& gpu = cuda_device(0);
  const std::unique_ptr<Timer> timer = make_timer(gpu);
  QuickTimer bench(gpu, *timer, problems, std::min(int64_t{16} << 30, timer->cold_cache_policy().spare_bytes));
  fmt::print("{}\n", to_json(gpu).dump());
  for (const Problem& problem : problems) {
    std::vector<const Kernel*> kernels = supported_kernels(problem, gpu);
    std::erase_if(kernels, [&](const Kernel* one) { return !one->name.starts_with(prefix) || !one->estimate_us; });
    if (kernels.empty()) continue;
    kernels = ranked_kernel_sets(kernels, problem, gpu, false).front().kernels;
    const double least_us = fastest(kernels, problem, gpu).estimate_us(problem, gpu);
    bench.start(problem);
    for (const Kernel* kernel : kernels) {
      if (kernel->estimate_us(problem, gpu) > kHopeless * least_us) continue;
      for (const Tuning& cut : cuts_of(*kernel, problem, gpu, other_cuts))
        fmt::print("{}\n",
                   to_json(Sample{problem, std::string(kernel->name), cut, bench.time(*kernel, cut).median_us}).dump());
    }
    std::fflush(stdout);
  }
}

}  // namespace blockscale::fit
