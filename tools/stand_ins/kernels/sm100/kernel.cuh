// The same kernel with a warp that plays the tensor core. It also notes how long it ran.
#pragma once

#include "kernels/blackwell/entries.cuh"
#include "kernels/sm100/back_end.h"
#include "kernels/sm100/cta.cuh"
#include "stand_ins/spans.cuh"

namespace blockscale::sm100 {

// It meets the others as often as Cta::run does.
template <class Job>
__device__ __forceinline__ void play_tensor_core() {
  TensorCore::clear();
  for (int meeting = 0; meeting < mma_ctas_of(Job::kSharing); ++meeting) Cta<Job>::meet();
  if (Cta<Job>::leads()) TensorCore::serve<ctas_of(Job::kSharing)>();
  Cta<Job>::meet();
}

template <class Job>
__global__ void __launch_bounds__(Cta<Job>::kThreads + 32, 1)
    tensor_products(const __grid_constant__ typename Job::Params params) {
  extern __shared__ __align__(1024) std::byte stages[];
  stand_ins::start_span();
  TensorCore::declare(shared_address(stages) + Cta<Job>::Layout::kBytes);
  if (uniform(static_cast<int>(threadIdx.x)) < Cta<Job>::kThreads) {
    Cta<Job>::run(params);
  } else {
    play_tensor_core<Job>();
  }
  stand_ins::end_span();
}

template <class OfJob>
struct Compiled {
  using Job = OfJob;
  static constexpr BackEnd kBackEnd = sm100::kBackEnd;
  static constexpr auto kKernel = tensor_products<Job>;
  static constexpr int kThreads = Cta<Job>::kThreads + 32;
  static constexpr int kSmemBytes = Cta<Job>::Layout::kBytes + TensorCore::kSmemBytes;
  static_assert(kSmemBytes <= kSm90.smem_per_block);
};

}  // namespace blockscale::sm100
