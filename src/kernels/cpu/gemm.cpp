// Dense and grouped GEMM, a batch of rows at a time: stage them, multiply, round into the output.
#include <cstring>

#include "kernels/cpu/pipeline.h"

namespace blockscale::cpu {
namespace {

constexpr int64_t kBatchBytes = 16 << 20;  // Of staged rows: they should still be in cache when they are multiplied.

struct GemmWorkspace {
  int64_t batch_rows;
  Run* runs;
  Staged input;
  int64_t bytes;
};

GemmWorkspace carve(int64_t chunk_bytes, const Problem& problem, std::byte* workspace) {
  const int64_t run_bytes = kMaxRunRows * Staged{nullptr, problem.k, chunk_bytes}.row_bytes();
  const int64_t rows = std::min(problem.m, ceil_div(kBatchBytes, run_bytes) * kMaxRunRows);
  Carver carver(workspace);
  return {rows, carver.take<Run>(max_runs(rows, problem.groups)), carver.take_staged(rows, problem.k, chunk_bytes),
          carver.bytes()};
}

void multiply_batch(const Routines& routines, const Problem& problem, const GemmCall& call, int64_t first_row,
                    std::span<const Run> runs, const Staged& staged) {
  const auto* input = static_cast<const std::byte*>(call.input);
  input += first_row * call.input_stride * dtype_bytes(problem.dtype);
  stage(routines, {input, problem.dtype, call.input_stride}, runs, staged);

  const LinearCombination& linear = call.linear;
  const GroupLayout layout{problem.gemm_shape()};
  multiply_runs(routines, layout, call.weights, runs, staged, [&](const Run& run, int64_t slab, const float* results) {
    for (int64_t row = 0; row < run.rows; ++row) {
      const int64_t output_row = first_row + run.first_row + row;
      const float* values = results + row * kSlabRows;
      std::array<float, kSlabRows> blended;
      if (linear.alpha != 1 || linear.beta != 0) {
        for (int64_t col = 0; col < layout.slab_width(slab); ++col) {
          const int64_t at = output_row * linear.c_stride + slab * kSlabRows + col;
          blended[col] = linear.alpha * values[col] +
                         (linear.beta != 0 ? linear.beta * load_float(linear.c, linear.dtype, at) : 0);
        }
        values = blended.data();
      }
      routines.store(values, layout.slab_width(slab), call.output, linear.dtype,
                     output_row * call.output_stride + slab * kSlabRows);
    }
  });
}

}  // namespace

int64_t gemm_workspace_bytes(int64_t chunk_bytes, const Problem& problem) {
  return carve(chunk_bytes, problem, nullptr).bytes;
}

void run_gemm(const Routines& routines, const Problem& problem, const GemmCall& call) {
  const GemmWorkspace workspace = carve(routines.chunk_bytes, problem, call.workspace);
  Run* runs_end = workspace.runs;
  int64_t batch_start = 0;
  int64_t row = 0;
  const auto flush = [&] {
    ThreadTeam::run(
        [&] { multiply_batch(routines, problem, call, batch_start, {workspace.runs, runs_end}, workspace.input); });
    runs_end = workspace.runs;
    batch_start = row;
  };
  for (int64_t group = 0; group < problem.groups; ++group) {
    const int64_t size = call.group_sizes == nullptr ? problem.m : call.group_sizes[group];
    const int64_t group_end = std::min(problem.m, row + size);
    while (row < group_end) {
      const int64_t end = std::min(group_end, batch_start + workspace.batch_rows);
      runs_end = append_runs(runs_end, group, row - batch_start, end - row);
      row = end;
      if (row == batch_start + workspace.batch_rows) flush();
    }
  }
  if (row > batch_start) flush();

  const int64_t element_bytes = dtype_bytes(call.linear.dtype);
  for (; row < problem.m; ++row) {
    std::memset(static_cast<std::byte*>(call.output) + row * call.output_stride * element_bytes, 0,
                problem.n * element_bytes);
  }
}

}  // namespace blockscale::cpu
