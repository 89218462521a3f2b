// From a back end's kernels to their entries in the registry.
//
// A `Compiled` is one compiled kernel: its Job, kBackEnd, kKernel, kThreads and kSmemBytes.
#pragma once

#include <deque>
#include <limits>
#include <string>
#include <vector>

#include "kernels/blackwell/back_end.h"
#include "kernels/blackwell/matmul_job.cuh"
#include "kernels/blackwell/packed_job.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/moe/pipeline.h"

namespace blockscale::blackwell {

template <class Compiled>
struct Persistent {
  using Job = typename Compiled::Job;
  using Pair = typename Job::Operands;
  static constexpr int kCtas = ctas_of(Job::kSharing);
  static constexpr Tiling kTiling{Job::kRows,    Job::kLines,   Job::kSharing,         Pair::kScaled,
                                  Pair::kChunks, Pair::kChunkK, Pair::kChunkLineBytes, Compiled::kBackEnd.mma_cost};

  // A CTA on each SM, however few the GPU has.
  static LaunchCode launch(const typename Job::Params& params, int64_t cluster_tasks, const Device& device,
                           void* stream) {
    const cuda::Grid grid{.ctas = std::clamp<int64_t>(device.cores / kCtas, 1, cluster_tasks) * kCtas,
                          .threads = Compiled::kThreads,
                          .smem_bytes = Compiled::kSmemBytes,
                          .cluster_ctas = kCtas > 1 ? kCtas : 0};
    return cuda::launch_chained(Compiled::kKernel, grid, device, stream, params);
  }
  static LaunchCode prepare() { return cuda::reserve_shared_memory(Compiled::kKernel, Compiled::kSmemBytes); }

  static const MmaProbe* probe() {
    if constexpr (Pair::kScaled) {
      return &Compiled::kBackEnd.scaled_probes->of(Pair::kA, Pair::kB);
    } else {
      return Compiled::kBackEnd.plain_probe;
    }
  }
};

// An entry that may split K is apart from one that never does, so that a batch-invariant plan can keep to the second.
template <class Compiled, bool kByTma, bool kSplits = false>
struct PackedEntry {
  using Pair = typename Compiled::Job::Operands;
  static constexpr Tiling kTiling = Persistent<Compiled>::kTiling;

  static int32_t parts_for(const Problem& problem, const Device& device) {
    return kSplits ? parts_of_k(kTiling, problem, device) : 1;
  }

  // A second product reads the codes that the first one made, if its input is quantized.
  static PackedParams params_of(const cuda::GemmChain& work, int index, const Problem& problem, const Device& device) {
    constexpr int kMostRasterTiles = 16;
    const cuda::GemmParams& product = work.products[index];
    const int32_t parts = parts_for(problem, device);
    const auto row_bytes = static_cast<int32_t>(Pair::kScaled ? product.input_stride_bytes : 2 * product.k);
    const bool is_static = problem.input_quant == InputQuant::kNvfp4Static;
    const auto [input_scale, hidden_scale] = is_static ? work.static_scales : StaticScales{};
    PackedParams params{.schedule = work.schedule,
                        .product = product,
                        .row_bytes = row_bytes,
                        .chunks = kTiling.chunks(product.k),
                        .part_chunks = kTiling.part_chunks(product.k, parts),
                        .raster_tiles = raster_height(int64_t{kTiling.lines} * row_bytes, kMostRasterTiles, device),
                        .sums = cuda::PartialSums::in(work.scratch, product, 0, parts),
                        .input_blocks = index == 0 ? work.scales.blocks : work.hidden_blocks,
                        .row_scales = is_static ? nullptr : work.scales.rows,
                        .static_scales = {index == 0 ? input_scale : hidden_scale, hidden_scale},
                        .output_blocks = work.hidden_blocks,
                        .output_count = work.products[1].input_count,
                        .row_copy = RowCopy::kCpAsync};
    if constexpr (Pair::kScaled) {
      const TileLayout layout{Pair::kA, product.rows, product.k, product.has_bias};
      const cuda::MappedRows lines{.data = product.weights + layout.codes_offset(0),
                                   .rows = layout.tiles() * kTaskRows,
                                   .row_bytes = layout.line_bytes(),
                                   .stride_bytes = layout.line_bytes(),
                                   .spread = is_spread(Pair::kA, Pair::kB),
                                   .batches = problem.all_groups(),
                                   .batch_stride_bytes = product.group_bytes};
      params.weights = box_map(lines, kTaskRows, Pair::kChunkLineBytes, device);
    }
    if constexpr (kByTma) {
      const cuda::MappedRows rows{product.input, product.input_count, row_bytes, product.input_stride_bytes};
      const bool gathers = product.input_rows != nullptr;
      params.row_copy = gathers ? RowCopy::kGather4 : RowCopy::kBoxes;
      constexpr int kBoxLines = lines_per_copy(RowCopy::kBoxes, Pair::kLineBytes);
      params.input =
          gathers ? gather_map(rows, Pair::kLineBytes, device) : box_map(rows, kBoxLines, Pair::kLineBytes, device);
    }
    return params;
  }

  static LaunchCode launch(const cuda::GemmChain& work, const Problem& problem, const Device& device, void* stream) {
    for (int index = 0; index < work.product_count; ++index) {
      const PackedParams params = params_of(work, index, problem, device);
      if (const LaunchCode code = Persistent<Compiled>::launch(params, device.cores, device, stream)) return code;
      if (params.sums.parts > 1) return cuda::launch_partial_sums(params.sums, params.product, true, device, stream);
    }
    return cudaSuccess;
  }

  static LaunchCode prepare() {
    if (const LaunchCode code = kSplits ? cuda::prepare_partial_sums() : 0) return code;
    return Persistent<Compiled>::prepare();
  }

  static constexpr cuda::GemmBackend kBackend{.packing = Pair::kScaled ? &kTilePacking : &cuda::bands::kPacking,
                                              .max_tile_slots = kTiling.lines,
                                              .launch = launch,
                                              .prepare = prepare,
                                              .takes_codes = Pair::kScaled,
                                              .scratch_bytes = kSplits ? cuda::partial_sums_bytes : nullptr,
                                              .makes_block_codes = Pair::kScaled};

  static double estimate(const Problem& problem, const Device& device) {
    return packed_estimate_us(kTiling, parts_for(problem, device), problem, device);
  }

  static const char* refuse(const Problem& problem, const Device& device) {
    if (const char* const reason = kSplits ? cuda::refuse_groups(problem, device) : nullptr) return reason;
    const auto fits = [](const GroupShape& shape) {
      return TileLayout{shape.format, shape.rows, shape.k}.tiles() * kTaskRows <= std::numeric_limits<int32_t>::max();
    };
    const bool addressable = problem.op == Op::kMoe ? fits(problem.gate_up_shape()) && fits(problem.down_shape())
                                                    : fits(problem.gemm_shape());
    return addressable || !Pair::kScaled ? nullptr : "a matrix of 2^38 weights is past TMA's coordinates";
  }
};

// One file's kernels.
class Entries {
 public:
  std::span<const Kernel> kernels() const { return kernels_; }

  // BACKEND_WEIGHTS_ACTIVATIONS_SCHEDULE_gather4, and the same with _cpasync. A pair has no _split, since
  // its tiles are for products that fill the GPU.
  template <class Compiled>
  void add_packed(std::string_view schedule) {
    using Pair = typename Compiled::Job::Operands;
    Needs needs{.formats = {Pair::kA},
                .features = Compiled::kBackEnd.features,
                .smem_bytes = Compiled::kSmemBytes,
                .first_use_test = true};
    std::string_view input_type;
    if constexpr (Pair::kScaled) {
      needs.dtypes = {DType::kBf16, DType::kF16};
      needs.input_quant = {input_quant_of(Pair::kB)};
      if (Pair::kB == Format::kNvfp4) needs.input_quant.insert(InputQuant::kNvfp4Static);
      input_type = name_of(Pair::kB);
    } else {
      needs.dtypes = {Pair::kType};
      input_type = name_of(Pair::kType);
    }
    add<Compiled, true, false>(name<Compiled>({name_of(Pair::kA), input_type, schedule, "gather4"}), needs);
    add<Compiled, false, false>(name<Compiled>({name_of(Pair::kA), input_type, schedule, "cpasync"}), needs);
    if constexpr (Compiled::Job::kSharing != Sharing::kPair)
      add<Compiled, true, true>(name<Compiled>({name_of(Pair::kA), input_type, schedule, "split"}), needs);
  }

  // BACKEND_matmul_A_B_SCHEDULE.
  template <class Compiled>
  void add_matmul(std::string_view schedule) {
    using Pair = typename Compiled::Job::Operands;
    kernels_.push_back({.name = name<Compiled>({"matmul", name_of(Pair::kA), name_of(Pair::kB), schedule}),
                        .needs = {.formats = {Pair::kB},
                                  .dtypes = kAnyFloat.dtypes,
                                  .features = Compiled::kBackEnd.features,
                                  .smem_bytes = Compiled::kSmemBytes,
                                  .a_formats = {Pair::kA},
                                  .first_use_test = true},
                        .reads_tiled_scales = true,
                        .probe = Persistent<Compiled>::probe(),
                        .refuse = refuse_group_sizes,
                        .workspace_bytes = [](const Problem& problem,
                                              const Device&) { return matmul_workspace_bytes(problem, Pair::kA); },
                        .estimate_us =
                            [](const Problem& problem, const Device& device) {
                              return matmul_estimate_us(Persistent<Compiled>::kTiling, problem, device);
                            },
                        .prepare = [](const Problem&) { return Persistent<Compiled>::prepare(); },
                        .matmul =
                            [](const Problem& problem, const Device& device, const MatmulCall& call) {
                              return run_matmul(Persistent<Compiled>::kTiling, Persistent<Compiled>::launch, problem,
                                                device, call);
                            }});
  }

 private:
  template <class Compiled, bool kByTma, bool kSplits>
  void add(std::string_view full_name, const Needs& needs) {
    using Entry = PackedEntry<Compiled, kByTma, kSplits>;
    kernels_.push_back(cuda::describe<Entry::kBackend, !kSplits>({.name = full_name,
                                                                  .needs = needs,
                                                                  .sum_order = kSplits ? "" : Compiled::kBackEnd.name,
                                                                  .bits_depend_on_batch = kSplits,
                                                                  .probe = Persistent<Compiled>::probe(),
                                                                  .refuse = Entry::refuse,
                                                                  .estimate_us = Entry::estimate}));
  }

  template <class Compiled>
  std::string_view name(std::initializer_list<std::string_view> words) {
    std::string& whole = names_.emplace_back(Compiled::kBackEnd.name);
    for (const std::string_view word : words) whole.append("_").append(word);
    return whole;
  }

  std::deque<std::string> names_;
  std::vector<Kernel> kernels_;
};

// What both back ends multiply. Each calls add(Pair{}).
template <class Add>
void for_each_scaled_packing(Add add) {
  using enum Format;
  add(Scaled<kNvfp4, kNvfp4>{});
  add(Scaled<kMxfp4, kMxfp4>{});
  add(Scaled<kMxfp4, kMxfp8E4m3>{});
  add(Scaled<kMxfp8E4m3, kMxfp8E4m3>{});
}

template <class Add>
void for_each_decoded_packing(Add add) {
  using enum Format;
  add(Decoded<kNvfp4, DType::kBf16>{});
  add(Decoded<kNvfp4, DType::kF16>{});
  add(Decoded<kMxfp4, DType::kBf16>{});
  add(Decoded<kMxfp4, DType::kF16>{});
  add(Decoded<kMxfp8E4m3, DType::kBf16>{});
  add(Decoded<kMxfp8E4m3, DType::kF16>{});
}

// E5M2 is for gradients, which training has on the left.
template <class Add>
void for_each_matmul_pair(Add add) {
  using enum Format;
  add(Scaled<kNvfp4, kNvfp4>{});
  add(Scaled<kMxfp4, kMxfp4>{});
  add(Scaled<kMxfp8E4m3, kMxfp4>{});
  add(Scaled<kMxfp8E4m3, kMxfp8E4m3>{});
  add(Scaled<kMxfp8E5m2, kMxfp8E4m3>{});
}

}  // namespace blockscale::blackwell
