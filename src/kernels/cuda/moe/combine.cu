#include "base/limits.h"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/pairs.cuh"
#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/moe/combine.h"

namespace blockscale::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kVectorValues = 8;
constexpr int kLineVectors = 8;  // Of a cache line.
constexpr int kInFlight = 8;
static_assert(round_up(kMaxTopK + kMaxSharedExperts, kInFlight) <= kThreads);

constexpr int32_t blocks_per_token(int32_t hidden) { return ceil_div(hidden, kThreads * kVectorValues); }

struct alignas(8) Term {
  int32_t slot;  // -1 adds nothing.
  float weight;
};

__device__ Term term_of(const CombineParams& params, int32_t token, int32_t choice) {
  if (choice < params.top_k) {
    const int32_t pair = token * params.top_k + choice;
    const int32_t slot = __ldcg(params.pair_slots + pair);
    const float weight = params.pair_weights != nullptr ? __ldcg(params.pair_weights + pair) : 1;
    return {slot, slot >= 0 ? weight : 0};
  }
  const int32_t shared = choice - params.top_k;
  if (shared >= params.shared_experts) return {-1, 0};
  return {shared * params.tokens + token, params.shared_weights != nullptr ? __ldcg(params.shared_weights + token) : 1};
}

template <DType kType>
__device__ __forceinline__ void add(float (&sums)[kVectorValues], const uint4& vector, float weight) {
  const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int j = 0; j < kVectorValues; j += 2) {
    const float2 values = unpack_pair<kType>(pairs[j / 2]);
    sums[j] += weight * values.x;
    sums[j + 1] += weight * values.y;
  }
}

template <DType kType>
__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ CombineParams params) {
  __shared__ Term terms[kThreads];
  const auto token = static_cast<int32_t>(blockIdx.x / blocks_per_token(params.hidden));
  const auto vector = static_cast<int32_t>(blockIdx.x % blocks_per_token(params.hidden) * kThreads + threadIdx.x);
  const int64_t vectors_per_row = params.hidden / kVectorValues;
  let_next_kernel_start();
  terms[threadIdx.x] = term_of(params, token, static_cast<int32_t>(threadIdx.x));
  __syncthreads();
  wait_for_previous_kernel();
  if (vector >= vectors_per_row) return;

  const uint4* const column = reinterpret_cast<const uint4*>(params.slot_outputs) + vector;
  uint4* const output = reinterpret_cast<uint4*>(params.output + token * params.output_stride_bytes) + vector;
  float sums[kVectorValues] = {};
  if (params.adds_to_output) add<kType>(sums, __ldcg(output), 1);
  for (int32_t first = 0; first < params.top_k + params.shared_experts; first += kInFlight) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int32_t slot = terms[first + i].slot;
      loaded[i] = slot >= 0 ? __ldcs(column + slot * vectors_per_row) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) add<kType>(sums, loaded[i], terms[first + i].weight);
  }
  *output = {pack_pair<kType>(sums[0], sums[1]), pack_pair<kType>(sums[2], sums[3]), pack_pair<kType>(sums[4], sums[5]),
             pack_pair<kType>(sums[6], sums[7])};
  if (!params.discards) return;
  __syncwarp();
  const auto in_line = static_cast<int32_t>(threadIdx.x % kLineVectors);
  for (int32_t choice = in_line; choice < params.top_k + params.shared_experts; choice += kLineVectors) {
    if (terms[choice].slot >= 0) discard_line(column - in_line + terms[choice].slot * vectors_per_row);
  }
}

}  // namespace

LaunchCode prepare_combine() {
  if (const LaunchCode code = reserve_shared_memory(combine<DType::kBf16>, 0)) return code;
  return reserve_shared_memory(combine<DType::kF16>, 0);
}

LaunchCode launch_combine(CombineParams params, DType dtype, const Device& device, void* stream) {
  // Slot outputs that are still in L2 need never reach DRAM. Past a few times its size, too few of them are.
  const int64_t bytes = int64_t{2} * params.tokens * (params.top_k + params.shared_experts) * params.hidden;
  params.discards = params.hidden % (kLineVectors * kVectorValues) == 0 && bytes < 3 * device.l2_bytes;
  const Grid grid{int64_t{params.tokens} * blocks_per_token(params.hidden), kThreads};
  return launch_chained(dtype == DType::kBf16 ? combine<DType::kBf16> : combine<DType::kF16>, grid, device, stream,
                        params);
}

}  // namespace blockscale::cuda
