// Quantizing on any GPU.
//
// A thread takes 16 values: an NVFP4 block, or half of an MX block, whose amax it shares with the next lane.
// The threads cover the scales' padding too, so that no memset is needed.
// A computed global scale needs no workspace: its own word first collects the tensor's amax, by integer atomics.
#include <array>

#include "kernels/cuda/common/codes.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/reduce.cuh"
#include "kernels/cuda/common/runs.cuh"
#include "kernels/kernel.h"

namespace blockscale::cuda {
namespace {

constexpr int kRun = 16;

using Run = std::array<float, kRun>;

struct QuantizeParams {
  RunGrid grid;
  Problem problem;
  QuantizeCall call;
};

__global__ void clear_amax(float* word) {
  wait_for_previous_kernel();
  *word = 0;
}

__global__ void __launch_bounds__(RunGrid::kThreads) collect_amax(const __grid_constant__ QuantizeParams params) {
  const QuantizeCall& call = params.call;
  wait_for_previous_kernel();
  __shared__ int32_t cta_amax;
  if (threadIdx.x == 0) cta_amax = 0;
  __syncthreads();
  int32_t amax = 0;
  params.grid.for_each([&](int64_t row, int64_t run) {
    if (row >= params.grid.rows) return;
    const Run values = load_floats<kRun>(call.input, params.problem.dtype, row * call.input_stride + run * kRun);
#pragma unroll
    for (const float value : values) amax = max(amax, finite_magnitude_bits(value));
  });
  amax = __reduce_max_sync(kWholeWarp, amax);
  if (threadIdx.x % warpSize == 0) atomicMax(&cta_amax, amax);
  __syncthreads();
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<int32_t*>(call.output.global_scale.address), cta_amax);
}

__global__ void amax_to_global_scale(QuantizeCall call) {
  wait_for_previous_kernel();
  *call.output.global_scale.address = nvfp4_global_scale(*call.output.global_scale.address, call.recipe);
}

template <Format kFormat>
__global__ void __launch_bounds__(RunGrid::kThreads) quantize(const __grid_constant__ QuantizeParams params) {
  const Problem& problem = params.problem;
  const QuantizeCall& call = params.call;
  constexpr int kRunsPerBlock = block_size(kFormat) / kRun;
  wait_for_previous_kernel();
  const float global = call.output.global_scale.read().value;
  params.grid.for_each([&](int64_t row, int64_t run) {
    const int64_t col = run * kRun;
    const bool inside = row < problem.m && col < problem.k;
    const Run values = inside ? load_floats<kRun>(call.input, problem.dtype, row * call.input_stride + col) : Run{};
    const float amax = block_amax<kFormat>(values);

    BlockScale scale;
    if (inside) {
      scale = block_scale(kFormat, call.recipe, amax, global);
      store_run(call.output.row_codes(row) + code_bytes(kFormat, col), encode_run<kFormat>(values, scale));
    }
    if (row < params.grid.rows && run % kRunsPerBlock == 0) {
      call.output.scale(row, run / kRunsPerBlock) = scale.byte;
    }
  });
}

LaunchCode write_global_scale(const Problem& problem, const Device& device, const QuantizeCall& call) {
  constexpr int64_t kCtasPerSm = 8;  // Few, since each ends with an atomic on the same word.
  if (const LaunchCode code = launch_chained(clear_amax, {1, 1}, device, call.stream, call.output.global_scale.address))
    return code;
  if (const RunGrid runs{problem.m, problem.k / kRun}; runs.count() > 0) {
    const Grid grid = runs.launch_grid(device.cores * kCtasPerSm);
    if (const LaunchCode code = launch_chained(collect_amax, grid, device, call.stream, {runs, problem, call}))
      return code;
  }
  return launch_chained(amax_to_global_scale, {1, 1}, device, call.stream, call);
}

LaunchCode launch(const Problem& problem, const Device& device, const QuantizeCall& call) {
  if (call.compute_global_scale) {
    if (const LaunchCode code = write_global_scale(problem, device, call)) return code;
  }
  const int block = block_size(problem.format);
  const RunGrid padded{padded_rows(call.output.scale_layout, problem.m),
                       padded_blocks(call.output.scale_layout, problem.k / block) * (block / kRun)};
  if (padded.count() == 0) return cudaSuccess;
  const auto kernel = with_format(problem.format, [](auto format) { return &quantize<format()>; });
  return launch_chained(kernel, padded.launch_grid(), device, call.stream, {padded, problem, call});
}

}  // namespace

std::span<const Kernel> quantize_kernels() {
  static constexpr std::array kKernels{
      Kernel{.name = "cuda_quantize", .needs = kAnyFormatAndFloat, .quantize = launch}};
  return kKernels;
}

}  // namespace blockscale::cuda
