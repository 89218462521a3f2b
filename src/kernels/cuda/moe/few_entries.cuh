// The host's side of the few-token kernels. A Form also has kFirstUseTest, and estimate_us() for one launch.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>

#include "kernels/cuda/moe/few_sum.cuh"
#include "kernels/cuda/moe/few_tokens.cuh"
#include "kernels/kernel.h"

namespace blockscale::cuda::few {

inline constexpr int64_t kMostPartialBytes = 24 << 20;  // One launch's partial outputs should stay in L2.

inline Matrices matrices_of(const GroupShape& shape, const std::byte* weights) {
  return {.weights = weights,
          .group_bytes = kPacking.group_bytes(shape),
          .bands_offset = static_cast<int32_t>(bands_offset(shape.format, shape.rows, shape.has_bias)),
          .band_bytes = static_cast<int32_t>(band_bytes(shape.format, shape.k)),
          .bands = static_cast<int32_t>(ceil_div(shape.rows, kBandRows)),
          .chunks = static_cast<int32_t>(ceil_div(shape.k, kChunkK))};
}

inline int64_t token_clusters(const Problem& problem) {
  return problem.slots_per_token() * ceil_div(problem.n, kChunkK);
}

inline int64_t token_partial_bytes(const Problem& problem) {
  return token_clusters(problem) * round_up(problem.k, kBandRows) * int64_t{sizeof(float)};
}

// More tokens than this go in several launches.
inline Problem one_launch(Problem problem) {
  problem.m =
      std::min({problem.m, kMaxSlots / problem.slots_per_token(), kMostPartialBytes / token_partial_bytes(problem)});
  return problem;
}

// Returns the largest cluster size at which every CTA starts at once. A cluster must fit within one group of SMs, which
// wastes some room.
inline int cluster_ctas(const Problem& problem, const Device& device) {
  const int64_t room =
      int64_t{device.cores} * few_ctas_per_sm(problem.format) * 15 / 16 / (problem.m * token_clusters(problem));
  return static_cast<int>(std::bit_floor(static_cast<uint32_t>(std::clamp<int64_t>(room, 1, kMostClusterCtas))));
}

// One call of at most one_launch() tokens on a GPU where it has not been timed, in the unit of count_work(). The
// constants are an H200's.
inline double rough_us(const Problem& problem, int sms, const CostRates& rates, int ctas, bool clusters) {
  constexpr double kSlotsPerChunk = 36;    // Decoding a weight, with its MMA, takes as long as this many slots' MMAs.
  constexpr double kCyclesPerByte = 0.48;  // An SM spends this on each byte of the partial outputs.
  const auto slots = static_cast<double>(problem.m * problem.slots_per_token());
  const double passes = std::max(expected_groups(problem), slots / kMaxColumns);
  const auto slices = static_cast<double>(ceil_div(problem.n, kChunkK));
  const auto slice_chunks = static_cast<double>(problem.expert_matrices() * ceil_div(problem.k, kChunkK));
  const double busiest_chunks = std::ceil(passes * slices * ctas / sms) * slice_chunks / ctas;
  const double partial_cycles = kCyclesPerByte * static_cast<double>(problem.m * token_partial_bytes(problem));
  return time_us({.sm_cycles = busiest_chunks * 2 * kBandRows * kChunkK * kSlotsPerChunk / rates.mma_flops_per_cycle,
                  .dram_bytes = passes * slices * slice_chunks * chunk_bytes(problem.format),
                  .launches = clusters || ctas == 1 ? 2.0 : 4.0,  // A launch between the products measures as two.
                  .latency_us = partial_cycles / sms / rates.sm_cycles_per_us},
                 rates);
}

// The CTAs that share a slice. Without clusters that takes another launch, which only idle SMs can gain back. The rates
// are the default ones, since a call does not know those that its estimate was calibrated with.
inline int slice_ctas(const Problem& problem, const Device& device, bool clusters) {
  if (!clusters && 2 * problem.m * token_clusters(problem) > device.cores) return 1;
  const int ctas = cluster_ctas(problem, device);
  const auto us = [&](int shared_by) {
    return rough_us(problem, device.cores, default_rates(device), shared_by, false);
  };
  return clusters || us(ctas) < us(1) ? ctas : 1;
}

inline double rough_estimate_us(const Problem& problem, const Device& device, bool clusters) {
  return rough_us(problem, device.cores, device.rates, slice_ctas(problem, device, clusters), clusters);
}

inline int64_t partial_bytes(const Problem& problem) { return one_launch(problem).m * token_partial_bytes(problem); }

template <class Form>
int64_t workspace_bytes(const Problem& problem, const Device& device) {
  const int64_t most_ctas = Form::kClusters ? 0 : device.cores * few_ctas_per_sm(problem.format);
  return partial_bytes(problem) + most_ctas * kThreads * int64_t{sizeof(float2)};
}

// The final sum is cut into 4 to 32 parts, enough that a thread's loads are all in flight at once.
inline int sum_parts_log2(const Problem& problem) {
  return std::clamp<int>(
      static_cast<int>(std::bit_width(static_cast<uint64_t>(token_clusters(problem) - 1) / kSumsInFlight)), 2, 5);
}

template <class Form, Format kFormat, DType kType>
auto kernel_for(const Problem& problem, bool apart) {
  if constexpr (!Form::kClusters) {
    if (apart)
      return problem.gated ? few_tokens<Form, kFormat, kType, 2, true> : few_tokens<Form, kFormat, kType, 1, true>;
  }
  return problem.gated ? few_tokens<Form, kFormat, kType, 2, false> : few_tokens<Form, kFormat, kType, 1, false>;
}

template <class Form, Format kFormat, DType kType>
LaunchCode launch(const Problem& problem, const Device& device, const MoeCall& call) {
  for (Problem rest = problem; rest.m > 0; rest.m -= one_launch(rest).m) {
    const Problem part = one_launch(rest);
    const int64_t first = problem.m - rest.m;
    const int ctas = slice_ctas(part, device, Form::kClusters);
    Params params{
        .gate_up = matrices_of(part.gate_up_shape(), call.gate_up),
        .down = matrices_of(part.down_shape(), call.down),
        .input = static_cast<const std::byte*>(call.input) + first * call.input_stride * 2,
        .input_stride_bytes = call.input_stride * 2,
        .output = static_cast<std::byte*>(call.output) + first * call.output_stride * 2,
        .output_stride_bytes = call.output_stride * 2,
        .partials = reinterpret_cast<float*>(call.workspace),
        .ids = static_cast<const std::byte*>(call.topk_ids) + first * part.top_k * dtype_bytes(call.ids_dtype),
        .weights = call.topk_weights + first * part.top_k,
        .shared_weights = call.shared_weights != nullptr ? call.shared_weights + first : nullptr,
        .ids_dtype = call.ids_dtype,
        .activation = call.activation,
        .hidden = static_cast<int32_t>(part.k),
        .intermediate = static_cast<int32_t>(part.n),
        .tokens = static_cast<int32_t>(part.m),
        .top_k = static_cast<int32_t>(part.top_k),
        .slots_per_token = static_cast<int32_t>(part.slots_per_token()),
        .experts = static_cast<int32_t>(part.groups),
        .columns = std::min(static_cast<int32_t>(std::bit_ceil(static_cast<uint32_t>(part.m))), kMaxColumns),
        .cluster_ctas_log2 = std::countr_zero(static_cast<unsigned>(ctas)),
        .by_slices = {1.0F / static_cast<float>(ceil_div(part.n, kChunkK))},
        .by_slots_per_token = {1.0F / static_cast<float>(part.slots_per_token())},
        .sum_parts_log2 = sum_parts_log2(part),
        .has_bias = part.has_bias,
        .adds_to_output = call.adds_to_output,
        .route = call.route,
        .handed_over = reinterpret_cast<float2*>(call.workspace + partial_bytes(problem))};
    const Grid grid{part.m * token_clusters(part) * ctas, kThreads,
                    smem_bytes(kFormat, Form::kClusters, ctas, params.columns), Form::kClusters ? ctas : 0};
    const bool apart = !Form::kClusters && ctas > 1;
    const auto run = [&](Products products) {
      params.products = products;
      return launch_chained(kernel_for<Form, kFormat, kType>(problem, apart), grid, device, call.stream, params);
    };
    if (const LaunchCode code = apart ? run(Products::kGateUp) : 0) return code;
    if (const LaunchCode code = run(apart ? Products::kDown : Products::kBoth)) return code;
    const Grid sum_grid{part.m * ceil_div(part.k, sum_columns(params.sum_parts_log2)), kSumThreads};
    if (const LaunchCode code = launch_chained(sum_partials<Form, kType>, sum_grid, device, call.stream, params))
      return code;
  }
  return cudaSuccess;
}

inline const char* refuse(const Problem& problem, const Device&) {
  if (problem.slots_per_token() > kMaxSlots) return "takes at most 32 experts per token, shared ones included";
  return token_partial_bytes(problem) > kMostPartialBytes ? "takes at most 1.2 billion weights per token" : nullptr;
}

inline bool routes(const Problem& problem, const Router& router) {
  return one_launch(problem).m == problem.m &&
         problem.m * routing::ranks_per_token(router, problem.groups) <= kMostRanks;
}

template <class Form>
double estimate(const Problem& problem, const Device& device) {
  const Problem part = one_launch(problem);
  return static_cast<double>(ceil_div(problem.m, part.m)) * Form::estimate_us(part, device);
}

template <class Form, Format kFormat, DType kType>
Kernel describe(const std::string& back_end) {
  constexpr int kMostSmemBytes = smem_bytes(kFormat, Form::kClusters, kMostClusterCtas, kMaxColumns);
  const std::string stem = back_end + "_" + std::string(name_of(kFormat)) + "_" + std::string(name_of(kType));
  constexpr EnumSet<Feature> kOfClusters{Feature::kMmaSync, Feature::kBulkCopy, Feature::kClusters,
                                         Feature::kDependentLaunch};
  return {.name = lasting_name(stem, "_few"),
          .needs = {.formats = {kFormat},
                    .dtypes = {kType},
                    .features = Form::kClusters ? kOfClusters : EnumSet{Feature::kMmaSync},
                    .smem_bytes = kMostSmemBytes,
                    .alignment_bytes = 16,
                    .functions = kEveryFunction,
                    .first_use_test = Form::kFirstUseTest},
          .packing = &kPacking,
          .bits_depend_on_batch = true,
          .tier = Form::kClusters ? Tier::kTuned : Tier::kPortable,
          .refuse = refuse,
          .workspace_bytes = workspace_bytes<Form>,
          .routes = routes,
          .estimate_us = estimate<Form>,
          .prepare =
              [](const Problem& problem) {
                for (const bool apart : {false, true}) {
                  const auto kernel = kernel_for<Form, kFormat, kType>(problem, apart);
                  if (const LaunchCode code = reserve_shared_memory(kernel, kMostSmemBytes)) return code;
                }
                return reserve_shared_memory(sum_partials<Form, kType>, 0);
              },
          .moe = launch<Form, kFormat, kType>};
}

// BACKEND_FORMAT_TYPE_few.
template <class Form>
std::span<const Kernel> entries(const std::string& back_end) {
  using enum Format;
  using enum DType;
  static const std::array kKernels{
      describe<Form, kMxfp4, kBf16>(back_end),     describe<Form, kMxfp4, kF16>(back_end),
      describe<Form, kNvfp4, kBf16>(back_end),     describe<Form, kNvfp4, kF16>(back_end),
      describe<Form, kMxfp8E4m3, kBf16>(back_end), describe<Form, kMxfp8E4m3, kF16>(back_end)};
  return kKernels;
}

}  // namespace blockscale::cuda::few
