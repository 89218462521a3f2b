// The residual add and the norm with an unquantized output, on any GPU. In decoding only its latency counts, so a
// thread takes a single run of a row where it can, and all its loads are in flight at once.
#include <array>

#include "kernels/cuda/common/reduce.cuh"
#include "kernels/cuda/common/runs.cuh"
#include "kernels/norm_call.h"

namespace blockscale::cuda {
namespace {

constexpr int kRun = 8;
constexpr int kMostThreads = 1024;
constexpr int kNarrowRows = 8;  // A CTA takes this many rows if one warp spans each, as it does an attention head.

using Run = std::array<float, kRun>;

struct Params {
  NormCall call;
  int64_t rows;
  int cols;
};

// One thread's runs of a row of x. It keeps the first, and reads any others again.
template <DType kType>
class RowPart {
 public:
  __device__ RowPart(const Params& params, int64_t row, int first_col, int step)
      : call_(params.call), row_(row), first_col_(first_col), step_(step), cols_(params.cols) {
    if (first_col < cols_) first_ = summed(first_col);
    for (int col = first_col + step; call_.residual != nullptr && col < cols_; col += step) summed(col);
  }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
    if (first_col_ < cols_) visit(first_col_, first_);
    for (int col = first_col_ + step_; col < cols_; col += step_)
      visit(col, load_floats<kRun>(call_.x(), kType, row_ * call_.x_stride() + col));
  }

  template <class Term>
  __device__ float sum_of(Term term) const {
    float sum = 0;
    for_each([&](int, const Run& run) {
#pragma unroll
      for (const float x : run) sum += term(x);
    });
    return sum;
  }

 private:
  __device__ Run summed(int col) const {
    Run run = load_floats<kRun>(call_.input, kType, row_ * call_.input_stride + col);
    if (call_.residual == nullptr) return run;
    const Run residual = load_floats<kRun>(call_.residual, kType, row_ * call_.residual_stride + col);
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] += residual[i];
    store_floats(call_.sum, kType, row_ * call_.sum_stride + col, run);
    if constexpr (kType != DType::kF32) run = widen_run<kType>(narrow_run<kType>(run));
    return run;
  }

  const NormCall& call_;
  int64_t row_;
  int first_col_;
  int step_;
  int cols_;
  Run first_{};
};

template <DType kType, bool kNarrow>
__global__ void __launch_bounds__(kMostThreads) plain_norm(const __grid_constant__ Params params) {
  __shared__ BlockSum::Scratch scratch;
  BlockSum block_sum(scratch);
  const NormCall& call = params.call;
  const int64_t row = kNarrow ? int64_t{blockIdx.x} * kNarrowRows + threadIdx.x / 32 : blockIdx.x;
  const int first_col = static_cast<int>(kNarrow ? threadIdx.x % 32 : threadIdx.x) * kRun;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (row >= params.rows) return;

  const Run first_gamma = first_col < params.cols ? load_floats<kRun>(call.gamma, kType, first_col) : Run{};
  const RowPart<kType> x(params, row, first_col, static_cast<int>(blockDim.x) * kRun);
  const auto mean_of = [&](auto term) {
    const float own = x.sum_of(term);
    return (kNarrow ? lane_sum(own) : block_sum(own)) / static_cast<float>(params.cols);
  };
  const float mean = call.norm.kind == NormKind::kLayer ? mean_of([](float value) { return value; }) : 0;
  const float rsigma =
      rsqrtf(mean_of([&](float value) { return (value - mean) * (value - mean); }) + call.norm.epsilon);
  if (first_col == 0 && call.mean != nullptr) call.mean[row] = mean;
  if (first_col == 0 && call.rsigma != nullptr) call.rsigma[row] = rsigma;

  x.for_each([&](int col, Run run) {
    const Run gamma = col == first_col ? first_gamma : load_floats<kRun>(call.gamma, kType, col);
    const Run beta = call.beta != nullptr ? load_floats<kRun>(call.beta, kType, col) : Run{};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      run[i] = normalized(run[i], mean, rsigma, gamma[i] + call.norm.gamma_offset(),
                          call.beta != nullptr ? beta[i] : kNoBeta);
    }
    store_floats(call.output, kType, row * call.output_stride + col, run);
  });
}

LaunchCode launch(const Problem& problem, const Device& device, const NormCall& call) {
  const auto threads = static_cast<int>(std::min<int64_t>(round_up(problem.k / kRun, 32), kMostThreads));
  const bool narrow = threads == 32;
  const auto kernel = with_float_dtype(
      problem.dtype, [&](auto type) { return narrow ? &plain_norm<type(), true> : &plain_norm<type(), false>; });
  const Grid grid = narrow ? Grid{ceil_div(problem.m, kNarrowRows), 32 * kNarrowRows} : Grid{problem.m, threads};
  return launch_chained(kernel, grid, device, call.stream, {call, problem.m, static_cast<int>(problem.k)});
}

}  // namespace

std::span<const Kernel> plain_norm_kernels() {
  static constexpr std::array kKernels{Kernel{.name = "cuda_plain_norm", .needs = kAnyFloat, .plain_norm = launch}};
  return kKernels;
}

}  // namespace blockscale::cuda
