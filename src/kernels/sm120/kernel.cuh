// The kernel that runs a job on RTX 50, RTX PRO 6000 and DGX Spark.
#pragma once

#include "kernels/blackwell/entries.cuh"
#include "kernels/sm120/back_end.h"
#include "kernels/sm120/cta.cuh"

namespace blockscale::sm120 {

template <class Job, Schedule kSchedule>
__global__ void __launch_bounds__(kThreads, 1) warp_products(const __grid_constant__ typename Job::Params params) {
  Cta<Job, kSchedule>::run(params);
}

template <class OfJob, Schedule kSchedule>
struct Compiled {
  using Job = OfJob;
  static constexpr BackEnd kBackEnd = sm120::kBackEnd;
  static constexpr auto kKernel = warp_products<Job, kSchedule>;
  static constexpr int kThreads = sm120::kThreads;
  static constexpr int kSmemBytes = Cta<Job, kSchedule>::Layout::kBytes;
};

}  // namespace blockscale::sm120
