// The steps around grouped products, and their gradients. Each is one pass over memory.
#include "kernels/cuda/backward/derivatives.cuh"
#include "kernels/cuda/common/reduce.cuh"
#include "kernels/cuda/common/runs.cuh"
#include "kernels/rows_call.h"

namespace blockscale::cuda {
namespace {

constexpr int kThreads = RunGrid::kThreads;

using Run = std::array<float, kRowRun>;

template <class Call>
struct Params {
  Call call;
  int32_t rows;
  int32_t width;
  DType dtype;

  __device__ Run load(const void* data, int64_t first) const { return load_floats<kRowRun>(data, dtype, first); }
  __device__ void store(void* data, int64_t first, const Run& run) const { store_floats(data, dtype, first, run); }
};

template <class Call>
Params<Call> params_of(const Problem& problem, const Call& call) {
  return {call, static_cast<int32_t>(problem.m), static_cast<int32_t>(problem.k), problem.dtype};
}

// A warp takes a row.
__global__ void __launch_bounds__(kThreads) gather_rows(const __grid_constant__ Params<GatherCall> params) {
  const GatherCall& call = params.call;
  const int64_t row = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  wait_for_previous_kernel();
  if (row >= params.rows) return;
  const int32_t slot = call.indices[row];
  const bool is_live = slot >= 0 && slot < call.tokens * call.top_k;
  const int64_t token = is_live ? slot / static_cast<int32_t>(call.top_k) : 0;
  const float weight = is_live && call.weights != nullptr ? call.weights[slot] : 1;
  const bool has_dot = is_live && call.dots != nullptr;
  float dot = 0;
  for (auto col = static_cast<int32_t>(threadIdx.x % 32 * kRowRun); col < params.width; col += 32 * kRowRun) {
    Run values = is_live ? params.load(call.input, token * call.input_stride + col) : Run{};
    const Run others = has_dot ? params.load(call.others, row * call.others_stride + col) : Run{};
#pragma unroll
    for (int i = 0; i < kRowRun; ++i) {
      dot = fmaf(values[i], others[i], dot);
      values[i] *= weight;
    }
    params.store(call.output, row * call.output_stride + col, values);
  }
  dot = lane_sum(dot);
  if (has_dot && threadIdx.x % 32 == 0) call.dots[slot] = dot;
}

__global__ void __launch_bounds__(kThreads) combine_rows(const __grid_constant__ Params<CombineCall> params) {
  const CombineCall& call = params.call;
  wait_for_previous_kernel();
  RunGrid{call.tokens, params.width / kRowRun}.for_each([&](int64_t token, int64_t run) {
    if (token >= call.tokens) return;
    Run sums{};
    for (int64_t slot = token * call.top_k; slot < (token + 1) * call.top_k; ++slot) {
      const int32_t row = call.indices[slot];
      if (row < 0 || row >= params.rows) continue;
      const float weight = call.weights != nullptr ? call.weights[slot] : 1;
      const Run values = params.load(call.input, row * call.input_stride + run * kRowRun);
#pragma unroll
      for (int i = 0; i < kRowRun; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
    }
    params.store(call.output, token * call.output_stride + run * kRowRun, sums);
  });
}

// A run of gate and one of up. Without a gate, the function takes up's.
struct Products {
  Run gate{};
  Run up{};

  __device__ void load(const Params<ActivationCall>& params, int64_t row, int64_t col) {
    const ActivationCall& call = params.call;
    if (call.interleaves()) {
      const auto both = load_floats<2 * kRowRun>(call.gate, params.dtype, row * call.gate_stride + 2 * col);
#pragma unroll
      for (int i = 0; i < 2 * kRowRun; ++i) (i % 2 == 0 ? gate : up)[i / 2] = both[i];
      return;
    }
    up = params.load(call.up, row * call.up_stride + col);
    gate = call.activation.gated ? params.load(call.gate, row * call.gate_stride + col) : up;
  }

  __device__ void store_as_gradients(const Params<ActivationCall>& params, int64_t row, int64_t col) const {
    const ActivationCall& call = params.call;
    if (call.interleaves()) {
      std::array<float, 2 * kRowRun> both;
#pragma unroll
      for (int i = 0; i < 2 * kRowRun; ++i) both[i] = (i % 2 == 0 ? gate : up)[i / 2];
      return store_floats(call.grad_gate, params.dtype, row * call.grad_gate_stride + 2 * col, both);
    }
    if (!call.activation.gated) return params.store(call.grad_up, row * call.grad_up_stride + col, gate);
    params.store(call.grad_gate, row * call.grad_gate_stride + col, gate);
    params.store(call.grad_up, row * call.grad_up_stride + col, up);
  }
};

template <ActivationFunction kFunction, bool kBackward>
__global__ void __launch_bounds__(kThreads) activate(const __grid_constant__ Params<ActivationCall> params) {
  const ActivationCall& call = params.call;
  wait_for_previous_kernel();
  RunGrid{params.rows, params.width / kRowRun}.for_each([&](int64_t row, int64_t run) {
    if (row >= params.rows) return;
    const int64_t col = run * kRowRun;
    const bool is_live = call.slots == nullptr || call.slots[row] >= 0;
    Products products;
    products.load(params, row, col);
    Run hidden = kBackward ? params.load(call.hidden, row * call.hidden_stride + col) : Run{};
#pragma unroll
    for (int i = 0; i < kRowRun; ++i) {
      const Tangent function = tangent_of_function<kFunction>(call.activation, products.gate[i]);
      const Tangent factor =
          call.activation.gated ? tangent_of_up<kFunction>(call.activation, products.up[i]) : Tangent{1, 0};
      products.gate[i] = is_live ? hidden[i] * function.slope * factor.value : 0;
      products.up[i] = is_live ? hidden[i] * function.value * factor.slope : 0;
      hidden[i] = is_live ? function.value * factor.value : 0;
    }
    if constexpr (kBackward) {
      products.store_as_gradients(params, row, col);
    } else {
      params.store(call.hidden, row * call.hidden_stride + col, hidden);
    }
  });
}

LaunchCode launch_gather(const Problem& problem, const Device& device, const GatherCall& call) {
  return launch_chained(gather_rows, {ceil_div(problem.m, kThreads / 32), kThreads}, device, call.stream,
                        params_of(problem, call));
}

LaunchCode launch_combine(const Problem& problem, const Device& device, const CombineCall& call) {
  const Grid grid = RunGrid{call.tokens, problem.k / kRowRun}.launch_grid();
  return launch_chained(combine_rows, grid, device, call.stream, params_of(problem, call));
}

LaunchCode launch_activation(const Problem& problem, const Device& device, const ActivationCall& call) {
  const auto kernel = with_activation(call.activation.function, [&](auto function) {
    constexpr ActivationFunction kFunction = decltype(function)::value;
    return call.is_backward() ? activate<kFunction, true> : activate<kFunction, false>;
  });
  const Grid grid = RunGrid{problem.m, problem.k / kRowRun}.launch_grid();
  return launch_chained(kernel, grid, device, call.stream, params_of(problem, call));
}

}  // namespace

std::span<const Kernel> rows_kernels() {
  static constexpr std::array kKernels{Kernel{.name = "cuda_rows",
                                              .needs = kAnyFloat,
                                              .gather = launch_gather,
                                              .combine = launch_combine,
                                              .activation = launch_activation}};
  return kKernels;
}

}  // namespace blockscale::cuda
