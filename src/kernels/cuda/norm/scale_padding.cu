#include "kernels/cuda/common/runs.cuh"
#include "kernels/cuda/norm/scale_padding.h"

namespace blockscale::cuda {
namespace {

struct Params {
  OutputMatrix matrix;
  RunGrid after_blocks;  // In the matrix's own lines.
  RunGrid after_lines;
};

__global__ void __launch_bounds__(RunGrid::kThreads) zero_padding(const __grid_constant__ Params params) {
  const OutputMatrix& matrix = params.matrix;
  wait_for_previous_kernel();
  params.after_blocks.for_each([&](int64_t line, int64_t block) {
    if (line < params.after_blocks.rows) matrix.scale(line, matrix.blocks() + block) = 0;
  });
  params.after_lines.for_each([&](int64_t line, int64_t block) {
    if (line < params.after_lines.rows) matrix.scale(matrix.lines() + line, block) = 0;
  });
}

}  // namespace

LaunchCode zero_scale_padding(const NormCall& call, const Device& device) {
  for (const OutputMatrix& matrix : {call.rowwise, call.columnwise}) {
    const int64_t blocks = padded_blocks(matrix.scale_layout, matrix.blocks());
    const Params params{matrix,
                        {matrix.lines(), blocks - matrix.blocks()},
                        {padded_rows(matrix.scale_layout, matrix.lines()) - matrix.lines(), blocks}};
    const RunGrid all{1, params.after_blocks.count() + params.after_lines.count()};
    if (all.count() == 0) continue;
    if (const LaunchCode code = launch_chained(zero_padding, all.launch_grid(), device, call.stream, params))
      return code;
  }
  return cudaSuccess;
}

}  // namespace blockscale::cuda
