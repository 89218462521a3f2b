#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/moe/epilogue.cuh"
#include "kernels/cuda/moe/partial_sums.h"

namespace blockscale::cuda {
namespace {

using namespace bands;

constexpr int kThreads = 128;
constexpr int kInFlight = 8;

struct Params {
  PartialSums sums;
  GemmParams product;
  bool takes_vectors;
  bool lets_next_start_early;
};

__global__ void __launch_bounds__(kThreads) add_partial_sums(const __grid_constant__ Params params) {
  const auto& [sums, product, takes_vectors, lets_next_start_early] = params;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  const auto slot = static_cast<int>(index / sums.quads);
  const int quad = sums.first_quad + static_cast<int>(index % sums.quads);
  if (lets_next_start_early) let_next_kernel_start();
  const auto [even, odd] = reinterpret_cast<const Header*>(product.weights)->multipliers;
  const float4 bias =
      product.has_bias ? reinterpret_cast<const float4*>(product.weights + kHeaderBytes)[quad] : float4{};
  wait_for_previous_kernel();
  if (slot >= sums.slots) return;

  float4 sum{};
  for (int first = 0; first < sums.parts; first += kInFlight) {
    float4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      loaded[i] = first + i < sums.parts ? __ldcg(sums.at(first + i, slot, quad)) : float4{};
#pragma unroll
    for (const float4& part : loaded) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
  }
  constexpr EpilogueTraits kTraits{.rows = 4, .type = DType{}, .activates = false, .quantizes = false};
  const float values[4]{sum.x * even + bias.x, sum.y * odd + bias.y, sum.z * even + bias.z, sum.w * odd + bias.w};
  run_epilogue<kTraits>(product, product.weights, 4 * quad, takes_vectors, [&](int offset, auto store) {
    store(true, params.product.output + slot * params.product.output_stride_bytes + offset, values, slot);
  });
}

}  // namespace

LaunchCode prepare_partial_sums() { return reserve_shared_memory(add_partial_sums, 0); }

LaunchCode launch_partial_sums(const PartialSums& sums, const GemmParams& product, bool lets_next_start_early,
                               const Device& device, void* stream) {
  const Grid grid{ceil_div(int64_t{sums.slots} * sums.quads, kThreads), kThreads};
  return launch_chained(add_partial_sums, grid, device, stream,
                        {sums, product, product.takes_stores_of(8), lets_next_start_early});
}

}  // namespace blockscale::cuda
