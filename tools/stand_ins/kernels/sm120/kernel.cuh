// The same kernel, which also notes how long it ran.
#pragma once

#include "kernels/blackwell/entries.cuh"
#include "kernels/sm120/back_end.h"
#include "kernels/sm120/cta.cuh"
#include "stand_ins/spans.cuh"

namespace blockscale::sm120 {

template <class Job, Schedule kSchedule>
__global__ void __launch_bounds__(kThreads, 1) warp_products(const __grid_constant__ typename Job::Params params) {
  stand_ins::start_span();
  Cta<Job, kSchedule>::run(params);
  stand_ins::end_span();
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
