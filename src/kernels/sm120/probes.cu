// Two warps of each scheduler multiply registers that never change.
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/probe_bits.cuh"
#include "kernels/sm120/back_end.h"
#include "kernels/sm120/ptx.cuh"

namespace blockscale::sm120 {
namespace {

constexpr int kThreads = 256;
constexpr int kMmas = 16;  // Each has its own sums, so that none waits for another.

struct Params {
  int rounds;
  float* sink;  // It is null. The compiler cannot know that, and so keeps the work.
};

template <Format kFormat>
__global__ void __launch_bounds__(kThreads, 1) probe(const Params params) {
  cuda::wait_for_previous_kernel();
  const auto codes = [](int index) { return cuda::random_codes<kFormat>(threadIdx.x * 4 * kMmas + index); };
  const uint4 a{codes(0), codes(1), codes(2), codes(3)};
  uint2 b[kMmas];
#pragma unroll
  for (int i = 0; i < kMmas; ++i) b[i] = {codes(4 + 2 * i), codes(5 + 2 * i)};
  const ScaleChoice scales{cuda::unit_scales(kFormat), 0, 0};
  float sums[kMmas][4]{};
#pragma unroll 1
  for (int round = 0; round < params.rounds; ++round) {
#pragma unroll
    for (int i = 0; i < kMmas; ++i) scaled_mma<kFormat, kFormat>(sums[i], a, b[i], scales, scales);
  }
  if (params.sink == nullptr) return;
#pragma unroll
  for (int i = 0; i < 4 * kMmas; ++i) params.sink[i] = sums[i / 4][i % 4];
}

template <Format kFormat>
constexpr MmaProbe describe(std::string_view operands, int step_k) {
  return {operands, 2.0 * 16 * 8 * step_k * kMmas * kThreads / 32, [](int rounds, const Device& device, void* stream) {
            return cuda::launch_chained(probe<kFormat>, {device.cores, kThreads}, device, stream, {rounds, nullptr});
          }};
}

}  // namespace

constinit const blackwell::ScaledProbes kScaledProbes{describe<Format::kNvfp4>("nvfp4", 64),
                                                      describe<Format::kMxfp4>("mxfp4", 64),
                                                      describe<Format::kMxfp8E4m3>("mxfp8", 32)};

}  // namespace blockscale::sm120
