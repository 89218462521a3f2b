// The norm's backward pass on any GPU.
//
// Block b takes rows b, b + grid, ..., and keeps its share of the sums over rows. A second kernel adds the shares in a
// fixed order, so the bits depend on nothing but the number of SMs.
#include <array>

#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/common/reduce.cuh"
#include "kernels/cuda/common/runs.cuh"
#include "kernels/norm_call.h"

namespace blockscale::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;
using Run = std::array<float, kRun>;

struct Params {
  NormBackwardCall call;
  DType dtype;
  int32_t rows;
  int32_t cols;
  int32_t shares;

  // Sum 0 is grad_gamma, and sum 1 grad_beta.
  __device__ float* share(int sum, int64_t index) const {
    return reinterpret_cast<float*>(call.workspace) + (sum * shares + index) * cols;
  }
};

// ---- RMSNorm of 16-bit rows that fit a block's registers: each is read once, through a ring in shared memory. ----

constexpr int kRingRuns = 4;
constexpr int kRingStages = 3;
constexpr int kRingCols = kThreads * kRingRuns * kRun;
constexpr int kRingBytesPerThread = kRingStages * kRingRuns * 2 * sizeof(uint4);

template <DType kType>
__device__ Run widen(const uint32_t (&pairs)[4]) {
  Run values;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float2 pair = unpack_pair<kType>(pairs[j]);
    values[2 * j] = pair.x;
    values[2 * j + 1] = pair.y;
  }
  return values;
}

// A thread reads only the slots that it filled, so the ring needs no barrier.
template <DType kType>
__global__ void __launch_bounds__(kThreads) rms_backward(const __grid_constant__ Params params) {
  extern __shared__ uint4 ring[];
  __shared__ BlockSum::Scratch scratch;
  BlockSum block_sum(scratch);
  const NormBackwardCall& call = params.call;
  const auto col = [](int run) { return static_cast<int>(run * blockDim.x + threadIdx.x) * kRun; };
  const auto slot = [&](int stage, int run, int operand) {
    return shared_address(ring + ((stage * kRingRuns + run) * 2 + operand) * blockDim.x + threadIdx.x);
  };
  const auto fetch = [&](int64_t row, int stage) {
    const auto* x = static_cast<const uint16_t*>(call.input) + row * call.input_stride;
    const auto* grad = static_cast<const uint16_t*>(call.grad_output) + row * call.grad_output_stride;
#pragma unroll
    for (int run = 0; run < kRingRuns; ++run) {
      const bool outside = col(run) >= params.cols;
      copy_16_bytes(slot(stage, run, 0), x + (outside ? 0 : col(run)), row < params.rows, outside);
      copy_16_bytes(slot(stage, run, 1), grad + (outside ? 0 : col(run)), row < params.rows, outside);
    }
    commit_copies();
  };
  wait_for_previous_kernel();

#pragma unroll
  for (int stage = 0; stage < kRingStages; ++stage) fetch(blockIdx.x + stage * gridDim.x, stage);
  Run gamma[kRingRuns];
#pragma unroll
  for (int run = 0; run < kRingRuns; ++run) {
    gamma[run] = col(run) < params.cols ? load_floats<kRun>(call.gamma, kType, col(run)) : Run{};
#pragma unroll
    for (float& value : gamma[run]) value += call.norm.gamma_offset();
  }
  let_next_kernel_start();

  Run grad_gamma[kRingRuns]{};
  const float inverse_cols = 1 / static_cast<float>(params.cols);
  float next_rsigma = call.rsigma[blockIdx.x];
  int stage = 0;
  for (int64_t row = blockIdx.x; row < params.rows; row += gridDim.x, stage = stage + 1 < kRingStages ? stage + 1 : 0) {
    const float rsigma = next_rsigma;
    if (row + gridDim.x < params.rows) next_rsigma = call.rsigma[row + gridDim.x];
    wait_for_commits<kRingStages - 1>();

    Run unit[kRingRuns];
    Run weighted[kRingRuns];
    float along_unit = 0;
#pragma unroll
    for (int run = 0; run < kRingRuns; ++run) {
      uint32_t pairs[2][4];
      load_shared<4>(pairs[0], slot(stage, run, 0));
      load_shared<4>(pairs[1], slot(stage, run, 1));
      const Run x = widen<kType>(pairs[0]);
      const Run grad = widen<kType>(pairs[1]);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        unit[run][i] = x[i] * rsigma;
        weighted[run][i] = grad[i] * gamma[run][i];
        grad_gamma[run][i] = fmaf(unit[run][i], grad[i], grad_gamma[run][i]);
        along_unit = fmaf(unit[run][i], weighted[run][i], along_unit);
      }
    }
    fetch(row + kRingStages * gridDim.x, stage);
    along_unit = block_sum(along_unit) * inverse_cols;

    auto* const to = static_cast<uint16_t*>(call.grad_input) + row * call.grad_input_stride;
#pragma unroll
    for (int run = 0; run < kRingRuns; ++run) {
      const auto pair = [&](int j) {
        return pack_pair<kType>(rsigma * fmaf(-along_unit, unit[run][2 * j], weighted[run][2 * j]),
                                rsigma * fmaf(-along_unit, unit[run][2 * j + 1], weighted[run][2 * j + 1]));
      };
      if (col(run) < params.cols) __stwb(reinterpret_cast<uint4*>(to + col(run)), {pair(0), pair(1), pair(2), pair(3)});
    }
  }
#pragma unroll
  for (int run = 0; run < kRingRuns; ++run) {
    if (col(run) < params.cols) store_run<true>(params.share(0, blockIdx.x) + col(run), grad_gamma[run]);
  }
}

// ---- Any norm, type and width: a row is read twice, and the shares stay in the workspace. ----

struct Terms {
  Run unit;  // The normalised input.
  Run grad;
  Run weighted;  // grad times gamma.
};

__device__ Terms load_terms(const Params& params, int64_t row, int col) {
  const NormBackwardCall& call = params.call;
  Terms terms{load_floats<kRun>(call.input, params.dtype, row * call.input_stride + col),
              load_floats<kRun>(call.grad_output, params.dtype, row * call.grad_output_stride + col),
              load_floats<kRun>(call.gamma, params.dtype, col)};
  const float mean = call.mean != nullptr ? call.mean[row] : 0;
  const float rsigma = call.rsigma[row];
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    terms.unit[i] = (terms.unit[i] - mean) * rsigma;
    terms.weighted[i] = terms.grad[i] * (terms.weighted[i] + call.norm.gamma_offset());
  }
  return terms;
}

template <class Term>
__device__ void add_to_share(float* share, bool first, Term term) {
  Run sums = first ? Run{} : load_run<kRun>(share);
#pragma unroll
  for (int i = 0; i < kRun; ++i) sums[i] += term(i);
  store_run(share, sums);
}

__global__ void __launch_bounds__(kThreads) any_backward(const __grid_constant__ Params params) {
  __shared__ BlockSum::Scratch scratch;
  BlockSum block_sum(scratch);
  const NormBackwardCall& call = params.call;
  const auto count = static_cast<float>(params.cols);
  const int first_col = static_cast<int>(threadIdx.x) * kRun;
  const int step = static_cast<int>(blockDim.x) * kRun;
  wait_for_previous_kernel();
  for (int64_t row = blockIdx.x; row < params.rows; row += gridDim.x) {
    float along_unit = 0;
    float along_ones = 0;
    for (int col = first_col; col < params.cols; col += step) {
      const Terms terms = load_terms(params, row, col);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        along_unit += terms.weighted[i] * terms.unit[i];
        along_ones += terms.weighted[i];
      }
    }
    along_unit = block_sum(along_unit) / count;
    along_ones = call.mean != nullptr ? block_sum(along_ones) / count : 0;
    const float rsigma = call.rsigma[row];
    for (int col = first_col; col < params.cols; col += step) {
      const Terms terms = load_terms(params, row, col);
      const bool first = row == blockIdx.x;
      add_to_share(params.share(0, blockIdx.x) + col, first, [&](int i) { return terms.grad[i] * terms.unit[i]; });
      if (call.grad_beta != nullptr) {
        add_to_share(params.share(1, blockIdx.x) + col, first, [&](int i) { return terms.grad[i]; });
      }
      Run grad_input;
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        grad_input[i] = rsigma * (terms.weighted[i] - along_ones - along_unit * terms.unit[i]);
      store_floats(call.grad_input, params.dtype, row * call.grad_input_stride + col, grad_input);
    }
  }
}

// ---- The sums. A block adds up 32 columns of one of them. ----

__global__ void __launch_bounds__(kThreads) add_shares(const __grid_constant__ Params params) {
  constexpr int kSlices = kThreads / 8;
  constexpr int kInFlight = 5;
  __shared__ float4 slice_sums[kSlices][8];
  const uint32_t blocks_per_sum = ceil_div(params.cols, 32);
  const int sum = blockIdx.x < blocks_per_sum ? 0 : 1;
  const auto first_col = static_cast<int>(blockIdx.x - sum * blocks_per_sum) * 32;
  const int col = first_col + static_cast<int>(threadIdx.x % 8) * 4;
  wait_for_previous_kernel();
  let_next_kernel_start();

  float4 total{};
  for (int first = static_cast<int>(threadIdx.x / 8); first < params.shares && col < params.cols;
       first += kSlices * kInFlight) {
    float4 terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + kSlices * i;
      terms[i] = index < params.shares ? __ldcg(reinterpret_cast<float4*>(params.share(sum, index) + col)) : float4{};
    }
#pragma unroll
    for (const float4& term : terms) total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
  }
  slice_sums[threadIdx.x / 8][threadIdx.x % 8] = total;
  __syncthreads();
  if (threadIdx.x >= 32 || first_col + static_cast<int>(threadIdx.x) >= params.cols) return;
  float result = 0;
#pragma unroll
  for (const auto& slice : slice_sums) result += reinterpret_cast<const float*>(slice)[threadIdx.x];
  (sum == 0 ? params.call.grad_gamma : params.call.grad_beta)[first_col + threadIdx.x] = result;
}

constexpr int64_t kMostBlocksPerSm = 4;

int64_t workspace_bytes(const Problem& problem, const Device& device) {
  return std::min(problem.m, device.cores * kMostBlocksPerSm) * 2 * problem.k * int64_t{sizeof(float)};
}

LaunchCode launch(const Problem& problem, const Device& device, const NormBackwardCall& call) {
  const bool ringed = call.norm.kind == NormKind::kRms && problem.dtype != DType::kF32 && problem.k <= kRingCols;
  // Short rows need more blocks to keep as many bytes in flight.
  const int64_t ctas_per_sm = ringed ? std::min(kRingCols / problem.k, kMostBlocksPerSm) : kMostBlocksPerSm;
  const Params params{call, problem.dtype, static_cast<int32_t>(problem.m), static_cast<int32_t>(problem.k),
                      static_cast<int32_t>(std::min(problem.m, device.cores * ctas_per_sm))};
  if (problem.m > 0) {
    auto kernel = any_backward;
    Grid grid{params.shares, std::min(round_up(params.cols / kRun, 32), kThreads)};
    if (ringed) {
      kernel = problem.dtype == DType::kBf16 ? rms_backward<DType::kBf16> : rms_backward<DType::kF16>;
      grid.threads = round_up(ceil_div(params.cols, kRingRuns * kRun), 32);
      grid.smem_bytes = int64_t{grid.threads} * kRingBytesPerThread;
      if (const LaunchCode code = reserve_shared_memory(kernel, int64_t{kThreads} * kRingBytesPerThread)) return code;
    }
    if (const LaunchCode code = launch_chained(kernel, grid, device, call.stream, params)) return code;
  }
  const Grid grid{ceil_div(problem.k, 32) * (call.grad_beta != nullptr ? 2 : 1), kThreads};
  return launch_chained(add_shares, grid, device, call.stream, params);
}

}  // namespace

std::span<const Kernel> norm_backward_kernels() {
  static constexpr std::array kKernels{Kernel{
      .name = "cuda_norm_backward",
      .needs = {.dtypes = kAnyFloat.dtypes, .smem_bytes = kThreads * kRingBytesPerThread + sizeof(BlockSum::Scratch)},
      .workspace_bytes = workspace_bytes,
      .norm_backward = launch}};
  return kKernels;
}

}  // namespace blockscale::cuda
