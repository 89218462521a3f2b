// Dequantizing on any GPU. The output is most of the traffic, so a thread takes 8 values: one 16-byte store of BF16.
#include <array>

#include "formats/scaling.h"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/runs.cuh"
#include "kernels/kernel.h"

namespace blockscale::cuda {
namespace {

constexpr int kRun = 8;

struct DequantizeParams {
  RunGrid grid;
  DType dtype;
  DequantizeCall call;
};

template <Format kFormat>
__global__ void __launch_bounds__(RunGrid::kThreads) dequantize(const __grid_constant__ DequantizeParams params) {
  const DequantizeCall& call = params.call;
  wait_for_previous_kernel();
  const GlobalScale global = call.input.global_scale.read();
  params.grid.for_each([&](int64_t row, int64_t run) {
    if (row >= params.grid.rows) return;
    const int64_t col = run * kRun;
    const auto codes = load_run<code_bytes(kFormat, kRun)>(call.input.row_codes(row) + code_bytes(kFormat, col));
    const float scale = decode_scale(call.input.scale(row, col / block_size(kFormat)), kFormat);
    std::array<float, kRun> values;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      values[i] = dequantized(decode(code_at(codes.data(), i, kFormat), element_of(kFormat)), scale, global);
    }
    store_floats(call.output, params.dtype, row * call.output_stride + col, values);
  });
}

LaunchCode launch(const Problem& problem, const Device& device, const DequantizeCall& call) {
  const RunGrid grid{problem.m, problem.k / kRun};
  const auto kernel = with_format(problem.format, [](auto format) { return &dequantize<format()>; });
  return launch_chained(kernel, grid.launch_grid(), device, call.stream, {grid, problem.dtype, call});
}

}  // namespace

std::span<const Kernel> dequantize_kernels() {
  static constexpr std::array kKernels{
      Kernel{.name = "cuda_dequantize", .needs = kAnyFormatAndFloat, .dequantize = launch}};
  return kKernels;
}

}  // namespace blockscale::cuda
