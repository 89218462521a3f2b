// The norm fused with quantizing, for every type, format, recipe and width, on any GPU.
//
// One kernel takes a row to a block, and reads it again from cache for each pass. A second quantizes down the columns,
// from the statistics that the first one stored. norm_bf16.cu has the one-pass kernels of the usual case.
#include <array>

#include "kernels/cuda/common/codes.cuh"
#include "kernels/cuda/common/runs.cuh"
#include "kernels/cuda/norm/scale_padding.h"

namespace blockscale::cuda {
namespace {

constexpr int kRun = 16;
constexpr int kMostRowThreads = 512;

struct Params {
  Problem problem;
  NormCall call;
  RunGrid tiles;  // For the columns' kernel.
};

template <size_t kCount>
using Floats = std::array<float, kCount>;

// y for kCount columns of any row.
template <int kCount>
class Normalizer {
 public:
  __device__ Normalizer(const Params& params, int64_t col) : params_(params), col_(col) {
    const NormCall& call = params.call;
    if (call.gamma == nullptr) return;
    gamma_ = load_floats<kCount>(call.gamma, params.problem.dtype, col);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      gamma_[i] += call.norm.gamma_offset();
      beta_[i] = kNoBeta;
    }
    if (call.beta != nullptr) beta_ = load_floats<kCount>(call.beta, params.problem.dtype, col);
  }

  __device__ Floats<kCount> operator()(int64_t row, float mean, float rsigma) const {
    const NormCall& call = params_.call;
    const DType dtype = params_.problem.dtype;
    Floats<kCount> values = load_floats<kCount>(call.x(), dtype, row * call.x_stride() + col_);
    if (call.gamma == nullptr) return values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = normalized(values[i], mean, rsigma, gamma_[i], beta_[i]);
    if (call.norm.f32_intermediate || dtype == DType::kF32) return values;
    return dtype == DType::kBf16 ? widen_run<DType::kBf16>(narrow_run<DType::kBf16>(values))
                                 : widen_run<DType::kF16>(narrow_run<DType::kF16>(values));
  }

 private:
  const Params& params_;
  int64_t col_;
  Floats<kCount> gamma_{};
  Floats<kCount> beta_{};
};

// Every pass gives a thread the same columns, so it reads only those sums that it wrote itself.
__device__ void add_residual(const Params& params, int64_t row) {
  const NormCall& call = params.call;
  const DType dtype = params.problem.dtype;
  for (int64_t col = threadIdx.x * kRun; col < params.problem.k; col += blockDim.x * kRun) {
    Floats<kRun> values = load_floats<kRun>(call.input, dtype, row * call.input_stride + col);
    const Floats<kRun> residual = load_floats<kRun>(call.residual, dtype, row * call.residual_stride + col);
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] += residual[i];
    store_floats(call.sum, dtype, row * call.sum_stride + col, values);
  }
}

template <class Term>
__device__ float row_mean(const Params& params, int64_t row, BlockSum& block_sum, Term term) {
  const NormCall& call = params.call;
  float sum = 0;
  for (int64_t col = threadIdx.x * kRun; col < params.problem.k; col += blockDim.x * kRun) {
    float run_sum = 0;
#pragma unroll
    for (const float x : load_floats<kRun>(call.x(), params.problem.dtype, row * call.x_stride() + col)) {
      run_sum += term(x);
    }
    sum += run_sum;
  }
  return block_sum(sum) / static_cast<float>(params.problem.k);
}

template <Format kFormat>
__global__ void __launch_bounds__(kMostRowThreads) norm_rows(const __grid_constant__ Params params) {
  __shared__ BlockSum::Scratch scratch;
  BlockSum block_sum(scratch);
  const NormCall& call = params.call;
  const int64_t row = blockIdx.x;
  wait_for_previous_kernel();

  float mean = 0;
  float rsigma = 1;
  if (call.residual != nullptr) add_residual(params, row);
  if (call.mean != nullptr) {
    mean = row_mean(params, row, block_sum, [](float x) { return x; });
    if (threadIdx.x == 0) call.mean[row] = mean;
  }
  if (call.rsigma != nullptr) {
    rsigma =
        rsqrtf(row_mean(params, row, block_sum, [&](float x) { return (x - mean) * (x - mean); }) + call.norm.epsilon);
    if (threadIdx.x == 0) call.rsigma[row] = rsigma;
  }
  if (!call.has_rowwise()) return;

  const float global = call.rowwise.global_scale.read().value;
  for (int64_t first = 0; first < params.problem.k; first += blockDim.x * kRun) {
    const int64_t col = first + threadIdx.x * kRun;
    const bool inside = col < params.problem.k;
    const Floats<kRun> y = inside ? Normalizer<kRun>(params, col)(row, mean, rsigma) : Floats<kRun>{};
    const float amax = block_amax<kFormat>(y);
    if (!inside) continue;
    const BlockScale scale = block_scale(kFormat, params.problem.recipe, amax, global);
    store_run(call.rowwise.codes_at(row, col), encode_run<kFormat>(y, scale));
    if (col % block_size(kFormat) == 0) call.rowwise.scale(row, col / block_size(kFormat)) = scale.byte;
  }
}

// A thread takes 8 rows by 4 columns, and a warp a block of 32 rows by 32 columns.
template <Format kFormat>
__global__ void __launch_bounds__(RunGrid::kThreads) norm_columns(const __grid_constant__ Params params) {
  constexpr int kRows = 8;
  constexpr int kCols = 4;
  const NormCall& call = params.call;
  wait_for_previous_kernel();
  params.tiles.for_each([&](int64_t block, int64_t thread) {
    if (block >= params.tiles.rows) return;
    const int64_t first_row = block * 32 + thread % 32 / 8 * kRows;
    const int64_t col = thread / 32 * 32 + thread % 8 * kCols;
    const Normalizer<kCols> normalize(params, col);
    std::array<Floats<kCols>, kRows> y{};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = first_row + i;
      if (row >= params.problem.m) break;
      y[i] = normalize(row, call.mean != nullptr ? call.mean[row] : 0, call.rsigma != nullptr ? call.rsigma[row] : 1);
    }
#pragma unroll
    for (int j = 0; j < kCols; ++j) {
      int32_t amax = 0;
#pragma unroll
      for (int i = 0; i < kRows; ++i) amax = max(amax, magnitude_bits(y[i][j]));
      amax = max(amax, exchange(amax, 8));
      amax = max(amax, exchange(amax, 16));
      const BlockScale scale = mx_block_scale(float_from_bits(amax), element_of(kFormat), params.problem.recipe);
      if (thread % 32 < 8) call.columnwise.scale(col + j, block) = scale.byte;
#pragma unroll
      for (int i = 0; i < kRows; ++i) y[i][j] *= scale.factor;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (first_row + i >= params.problem.m) break;
      store_run(call.columnwise.codes_at(first_row + i, col), encode_run<kFormat>(y[i], {}));
    }
  });
}

LaunchCode launch(const Problem& problem, const Device& device, const NormCall& call) {
  const Params params{problem, call, {ceil_div(problem.m, 32), problem.k}};
  if (call.has_rowwise() || call.rsigma != nullptr) {
    const auto kernel = with_format(problem.format, [](auto format) { return &norm_rows<format()>; });
    const auto threads = static_cast<int>(std::min<int64_t>(round_up(problem.k / kRun, 64) / 2, kMostRowThreads));
    if (const LaunchCode code = launch_chained(kernel, {problem.m, threads}, device, call.stream, params)) return code;
  }
  if (call.has_columnwise()) {
    const auto kernel =
        problem.format == Format::kMxfp8E4m3 ? norm_columns<Format::kMxfp8E4m3> : norm_columns<Format::kMxfp8E5m2>;
    if (const LaunchCode code = launch_chained(kernel, params.tiles.launch_grid(), device, call.stream, params)) {
      return code;
    }
  }
  return zero_scale_padding(call, device);
}

}  // namespace

// Any kernel that makes one pass comes first.
std::span<const Kernel> norm_kernels() {
  static constexpr std::array kKernels{
      Kernel{.name = "cuda_norm", .needs = kAnyFormatAndFloat, .tier = Tier::kLastResort, .norm = launch}};
  return kKernels;
}

}  // namespace blockscale::cuda
