// The routers on any GPU, with a warp for each token.
#include <algorithm>
#include <array>

#include "base/limits.h"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/moe/route.cuh"
#include "kernels/kernel.h"

namespace blockscale::cuda {
namespace {

using namespace routing;

constexpr int kMaxWarps = 4;
constexpr int kBatch = 8;  // So that 256 experts wait for memory once.

// What every GPU grants without being asked. It holds one token at the limit: groups that drop have two experts or
// more.
constexpr int64_t kMaxSmemBytes = 48 << 10;
static_assert((kMaxExperts + kMaxExperts / 2) * sizeof(Rank) <= kMaxSmemBytes);

struct RouteParams {
  int64_t tokens;
  int experts;
  int top_k;
  RouteCall call;
};

template <DType kDType>
__global__ void __launch_bounds__(kLanes* kMaxWarps) route(const __grid_constant__ RouteParams params) {
  extern __shared__ Rank shared_ranks[];
  const RouteCall& call = params.call;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int64_t token = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kLanes;
  if (token >= params.tokens) return;
  route_token<kMaxTopK / kLanes, kBatch>(
      call, params.experts, params.top_k,
      [&](int id) { return load_float(call.logits, kDType, token * call.logits_stride + id); },
      shared_ranks + threadIdx.x / kLanes * ranks_per_token(call.router, params.experts),
      [&](int slot, int id, float weight) {
        call.topk_ids[token * params.top_k + slot] = id;
        call.topk_weights[token * params.top_k + slot] = weight;
      });
}

LaunchCode launch(const Problem& problem, const Device& device, const RouteCall& call) {
  const int64_t token_bytes = ranks_per_token(call.router, problem.groups) * int64_t{sizeof(Rank)};
  const int warps = std::min(kMaxWarps, static_cast<int>(kMaxSmemBytes / token_bytes));
  const Grid grid{ceil_div(problem.m, warps), warps * kLanes, warps * token_bytes};
  const auto kernel = with_float_dtype(problem.dtype, [](auto dtype) { return &route<dtype()>; });
  return launch_chained(kernel, grid, device, call.stream,
                        {problem.m, static_cast<int>(problem.groups), static_cast<int>(problem.top_k), call});
}

}  // namespace

std::span<const Kernel> route_kernels() {
  static constexpr std::array kKernels{Kernel{.name = "cuda_route", .needs = kAnyFloat, .route = launch}};
  return kKernels;
}

}  // namespace blockscale::cuda
