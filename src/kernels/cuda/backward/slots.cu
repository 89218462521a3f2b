// Both kernels go by token and choice, not by slot, so that no result depends on the order within an expert.
#include "base/limits.h"
#include "kernels/cuda/backward/derivatives.cuh"
#include "kernels/cuda/backward/slots.h"
#include "kernels/cuda/common/reduce.cuh"
#include "kernels/cuda/common/runs.cuh"

namespace blockscale::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRun = 8;
static_assert(kMaxTopK + kMaxSharedExperts <= kThreads);

// It is -1 for an id outside the layer.
__device__ int32_t slot_of(const SlotsParams& params, int32_t token, int32_t choice) {
  return choice < params.top_k ? params.pair_slots[token * params.top_k + choice]
                               : (choice - params.top_k) * params.tokens + token;
}

__device__ const uint16_t* grad_row(const SlotsParams& params, int32_t token) {
  return static_cast<const uint16_t*>(params.call.grad_output) + token * params.call.grad_output_stride;
}

__global__ void __launch_bounds__(kThreads) spread(const __grid_constant__ SlotsParams params) {
  __shared__ int32_t slots[kThreads];
  const auto token = static_cast<int32_t>(blockIdx.x);
  const auto thread = static_cast<int32_t>(threadIdx.x);
  const int32_t choices = params.top_k + params.shared_experts;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (thread < choices) slots[thread] = slot_of(params, token, thread);
  __syncthreads();
  for (int32_t col = thread * kRun; col < params.hidden; col += kThreads * kRun) {
    const auto run = load_run<kRun, true>(grad_row(params, token) + col);
    for (int32_t choice = 0; choice < choices; ++choice) {
      if (slots[choice] >= 0)
        store_run<true>(reinterpret_cast<uint16_t*>(params.rows) + int64_t{slots[choice]} * params.hidden + col, run);
    }
  }
}

struct Slot {
  int32_t index;
  int32_t group;
  float weight;
  bool weighs_input;
};

// A warp takes a slot. Returns this lane's part of the gradient of its routing weight.
template <DType kType, ActivationFunction kFunction, bool kGated>
__device__ float through_activation(const SlotsParams& params, const Slot& slot) {
  constexpr int kWays = kGated ? 2 : 1;
  constexpr int kValues = kRun / kWays;  // One vector of products, so that a warp stores whole sectors.
  const KernelActivation& activation = params.call.layer.activation;
  const float inner = slot.weighs_input ? slot.weight : 1;
  float outer[2]{slot.weight, slot.weight};
  if (params.global_scales.first != nullptr) {
    const double* const scales = params.global_scales.of<double>(slot.group);
    const auto of_gate = static_cast<float>(scales[0]);
    const auto of_up = static_cast<float>(scales[1]);
    outer[0] *= of_gate / fmaxf(of_gate, of_up);
    outer[1] *= of_up / fmaxf(of_gate, of_up);
  }
  const int64_t first = int64_t{slot.index} * params.intermediate;
  auto* const products = reinterpret_cast<uint16_t*>(params.products) + kWays * first;
  const auto* const hidden_grads = reinterpret_cast<const uint16_t*>(params.hidden_grads) + first;
  float of_weight = 0;
  for (auto col = static_cast<int32_t>(threadIdx.x % 32 * kValues); col < params.intermediate; col += 32 * kValues) {
    auto values = widen_run<kType>(load_run<kRun, true>(products + kWays * col));
    const auto grads = widen_run<kType>(load_run<kValues, true>(hidden_grads + col));
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      float& gate = values[kWays * i];
      float& up = values[kWays * i + kWays - 1];
      const Tangent function = tangent_of_function<kFunction>(activation, inner * gate);
      const Tangent factor = kGated ? tangent_of_up<kFunction>(activation, inner * up) : Tangent{1, 0};
      const float to_gate = grads[i] * function.slope * factor.value;
      const float to_up = grads[i] * function.value * factor.slope;
      of_weight += slot.weighs_input ? to_gate * gate + to_up * up : grads[i] * function.value * factor.value;
      up = to_up * outer[1];
      gate = to_gate * outer[0];
    }
    store_run<true>(products + kWays * col, narrow_run<kType>(values));
  }
  return of_weight;
}

// A routing weight multiplies the down product's bias too.
template <DType kType>
__device__ float through_bias(const SlotsParams& params, int32_t token, int32_t group) {
  float sum = 0;
  for (auto col = static_cast<int32_t>(threadIdx.x % 32 * kRun); col < params.hidden; col += 32 * kRun) {
    const auto grads = widen_run<kType>(load_run<kRun, true>(grad_row(params, token) + col));
    const auto biases = load_run<kRun, true>(params.down_biases.of<float>(group) + col);
#pragma unroll
    for (int i = 0; i < kRun; ++i) sum = fmaf(grads[i], biases[i], sum);
  }
  return sum;
}

// A warp takes one of a token's choices, or all the pieces of its shared expert.
template <DType kType, ActivationFunction kFunction, bool kGated>
__global__ void __launch_bounds__(kThreads) activation_backward(const __grid_constant__ SlotsParams params) {
  const MoeCall& layer = params.call.layer;
  const uint32_t jobs_per_token = params.top_k + (params.shared_experts != 0 ? 1 : 0);
  const uint32_t job = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  const auto token = static_cast<int32_t>(job / jobs_per_token);
  const auto choice = static_cast<int32_t>(job % jobs_per_token);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (token >= params.tokens) return;

  const bool is_shared = choice == params.top_k;
  const int32_t at = is_shared ? token : token * params.top_k + choice;
  const float* const weights = is_shared ? layer.shared_weights : layer.topk_weights;
  float* const grads = is_shared ? params.call.grad_shared_weights : params.call.grad_topk_weights;
  // A live id is its own low word.
  const int32_t first_group =
      is_shared ? params.experts : static_cast<const int32_t*>(layer.topk_ids)[at * (dtype_bytes(layer.ids_dtype) / 4)];
  float of_weight = 0;
  for (int32_t piece = 0; piece < (is_shared ? params.shared_experts : 1); ++piece) {
    const Slot slot{slot_of(params, token, choice + piece), first_group + piece, weights != nullptr ? weights[at] : 1,
                    layer.activation.weighs_input && !is_shared};
    if (slot.index < 0) break;
    of_weight += through_activation<kType, kFunction, kGated>(params, slot);
    if (grads != nullptr && params.down_biases.first != nullptr)
      of_weight += through_bias<kType>(params, token, slot.group);
  }
  of_weight = lane_sum(of_weight);
  if (grads != nullptr && threadIdx.x % 32 == 0) grads[at] = of_weight;
}

// Experts without a gate have only ReLU².
template <DType kType>
auto activation_kernel(const ExpertActivation& activation) {
  if (!activation.gated) return activation_backward<kType, ActivationFunction::kRelu2, false>;
  return with_activation(activation.function,
                         [](auto function) { return activation_backward<kType, decltype(function)::value, true>; });
}

}  // namespace

LaunchCode launch_spread(const SlotsParams& params, const Device& device) {
  return launch_chained(spread, {params.tokens, kThreads}, device, params.call.layer.stream, params);
}

LaunchCode launch_activation_backward(const SlotsParams& params, const Device& device) {
  const MoeCall& layer = params.call.layer;
  const int64_t jobs = int64_t{params.tokens} * (params.top_k + std::min(params.shared_experts, 1));
  const auto kernel = params.dtype == DType::kBf16 ? activation_kernel<DType::kBf16>(layer.activation)
                                                   : activation_kernel<DType::kF16>(layer.activation);
  return launch_chained(kernel, {ceil_div(jobs, kThreads / 32), kThreads}, device, layer.stream, params);
}

}  // namespace blockscale::cuda
