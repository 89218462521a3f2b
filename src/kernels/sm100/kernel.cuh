// The kernel that runs a job on B200, B300 and Thor.
#pragma once

#include "kernels/blackwell/entries.cuh"
#include "kernels/sm100/back_end.h"
#include "kernels/sm100/cta.cuh"

namespace blockscale::sm100 {

template <class Job>
__global__ void __launch_bounds__(Cta<Job>::kThreads, 1)
    tensor_products(const __grid_constant__ typename Job::Params params) {
  Cta<Job>::run(params);
}

template <class OfJob>
struct Compiled {
  using Job = OfJob;
  static constexpr BackEnd kBackEnd = sm100::kBackEnd;
  static constexpr auto kKernel = tensor_products<Job>;
  static constexpr int kThreads = Cta<Job>::kThreads;
  static constexpr int kSmemBytes = Cta<Job>::Layout::kBytes;
};

}  // namespace blockscale::sm100
