// One thread of each SM issues MMAs of 128 by 256, on one stage that never changes.
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/probe_bits.cuh"
#include "kernels/sm100/back_end.h"
#include "kernels/sm100/tensor_memory.cuh"

namespace blockscale::sm100 {
namespace {

constexpr int kThreads = 128;
constexpr int kColumns = 512;
constexpr int kLines = 256;
constexpr int kSteps = kLongestLineBytes / kStepBytes;
constexpr int kBBytes = kLines * kLongestLineBytes;
constexpr int kCodeBytes = kBBytes + kTaskRows * kLongestLineBytes;
constexpr int kSmemBytes = kSm90.smem_per_sm / 2 + 1024;  // Two CTAs would wait for each other's tensor memory.

// Without scales the operands are BF16, and A is in tensor memory.
template <Format kFormat, bool kScaled>
__device__ void multiply(uint32_t b, uint32_t scales, uint32_t memory, int rounds) {
  const uint32_t own = memory + kLines;
  if constexpr (kScaled) {
    for (int tile = 0; tile < 3; ++tile) copy_scales<1>(own + 4 * tile, scales_descriptor(scales));
  }
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t lines = lines_descriptor(b + step * kStepBytes, kLongestLineBytes);
      if constexpr (!kScaled) {
        plain_mma<1>(memory, own + step * kStepBytes / 4, lines, plain_instruction(DType::kBf16, {kLines}),
                     round + step > 0);
      } else {
        scaled_mma<kFormat, kFormat, 1>(memory, moved(lines, kBBytes, 1), lines,
                                        scaled_instruction(kFormat, kFormat, {kLines}, 0), own, own + 4,
                                        round + step > 0);
      }
    }
  }
}

template <Format kFormat, bool kScaled>
__global__ void __launch_bounds__(kThreads, 1) probe(int rounds) {
  extern __shared__ __align__(1024) std::byte stages[];
  const uint32_t b = shared_address(stages);
  const uint32_t scales = b + kCodeBytes;
  const uint32_t done = scales + kScaleTileBytes;
  const uint32_t address_slot = done + 8;
  const auto meet = [] {
    fence_before_barrier();
    __syncthreads();
    fence_after_barrier();
  };
  const bool first_warp = uniform(static_cast<int>(threadIdx.x / 32)) == 0;
  cuda::wait_for_previous_kernel();
  for (uint32_t word = threadIdx.x; word < kCodeBytes / 4; word += kThreads)
    store_shared(b + 4 * word, kScaled ? cuda::random_codes<kFormat>(word) : cuda::random_pair(word));
  store_shared(scales + 4 * threadIdx.x, cuda::unit_scales(kFormat));
  if (threadIdx.x == 0) barrier_init(done, 1);
  fence_async_proxy();
  __syncwarp();
  if (first_warp) allocate_columns<1>(address_slot, kColumns);
  meet();
  uint32_t memory = 0;
  load_shared<1>(&memory, address_slot);
  if constexpr (!kScaled) {
    Fragment steps[kSteps];
    for (int i = 0; i < 4 * kSteps; ++i) steps[i / 4][i % 4] = cuda::random_pair(~(threadIdx.x * 4 * kSteps + i));
    for (const uint32_t lane : {0, 16})
      store_fragments(memory + tensor_address(threadIdx.x / 32 * 32 + lane, kLines), steps);
    wait_for_fragments();
    meet();
  }
  if (!first_warp) return;
  as_issuer([&] {
    multiply<kFormat, kScaled>(b, scales, memory, rounds);
    arrive_when_done<1, 1>(done);
  });
  __syncwarp();
  barrier_wait(done, 0);
  fence_after_barrier();
  free_columns<1>(memory, kColumns);
}

template <Format kFormat, bool kScaled = true>
constexpr MmaProbe describe(std::string_view operands, int step_k) {
  return {operands, 2.0 * kTaskRows * kLines * kSteps * step_k, [](int rounds, const Device& device, void* stream) {
            if (const LaunchCode code = cuda::reserve_shared_memory(probe<kFormat, kScaled>, kSmemBytes)) return code;
            return cuda::launch_chained(probe<kFormat, kScaled>, {device.cores, kThreads, kSmemBytes}, device, stream,
                                        rounds);
          }};
}

}  // namespace

constinit const MmaProbe kPlainProbe = describe<Format::kMxfp8E4m3, false>("bf16", 16);

constinit const blackwell::ScaledProbes kScaledProbes{describe<Format::kNvfp4>("nvfp4", 64),
                                                      describe<Format::kMxfp4>("mxfp4", 64),
                                                      describe<Format::kMxfp8E4m3>("mxfp8", 32)};

}  // namespace blockscale::sm100
