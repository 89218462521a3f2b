#include "kernels/cuda/moe/pipeline.h"

#include <algorithm>
#include <utility>

#include "formats/scaling.h"
#include "kernels/cuda/moe/combine.h"
#include "kernels/cuda/moe/counts.h"
#include "kernels/cuda/moe/patch.h"
#include "kernels/cuda/moe/quantize_rows.h"
#include "kernels/cuda/moe/sort.h"

namespace blockscale::cuda {
namespace {

bool quantizes(const Problem& problem) { return problem.input_quant != InputQuant::kAsGiven; }

RowCoding coding_of(const GemmBackend& backend, const Problem& problem) {
  return {problem.input_quant, problem.dtype, backend.takes_codes, backend.packing->rounding != WeightRounding::kNone};
}

bool suits_block_codes(const Problem& problem) { return is_blockwise(problem.input_quant) && problem.gated; }

bool may_make_block_codes(const GemmBackend& backend, const Problem& problem) {
  return backend.makes_block_codes && suits_block_codes(problem);
}

// Offsets into the workspace.
class Layout {
 public:
  Layout(const Problem& problem, const GemmBackend& backend) {
    // Quantized inputs come first. The two products take turns in that space, unless the first makes the second's
    // codes.
    if (quantizes(problem)) {
      const int64_t hidden_rows = problem.op == Op::kMoe ? problem.m * problem.slots_per_token() : 0;
      const RowCoding coding = coding_of(backend, problem);
      const int64_t input_bytes = coding.bytes(problem.m, problem.k);
      const int64_t hidden_bytes = coding.bytes(hidden_rows, problem.n);
      hidden_codes_ = coding.is_fp8_codes() || may_make_block_codes(backend, problem) ? round_up(input_bytes, 256) : 0;
      take(std::max(input_bytes, hidden_codes_ + hidden_bytes));
    }
    if (problem.op == Op::kGemm) {
      if (backend.scratch_bytes != nullptr) scratch_ = take(backend.scratch_bytes(problem));
      return;
    }
    const int64_t slots = problem.op == Op::kMoe ? problem.m * problem.slots_per_token() : problem.m;
    const int64_t tiles = most_tiles(slots, problem.all_groups(), backend.max_tile_slots);
    counters_ = take(sizeof(ScheduleCounters));
    tiles_ = take(tiles * int64_t{sizeof(TokenTile)});
    progress_ = take(tiles * int64_t{sizeof(int32_t)});
    if (problem.op != Op::kMoe) return;
    slot_tokens_ = take(slots * int64_t{sizeof(int32_t)});
    slot_weights_ = take(slots * int64_t{sizeof(float)});
    pair_slots_ = take(problem.m * problem.top_k * int64_t{sizeof(int32_t)});
    if (quantizes(problem)) {  // The second product reads a copy, and so may overwrite the original.
      activated_ = slot_outputs_ = take(slots * std::max(problem.n, problem.k) * kValueBytes);
      return;
    }
    activated_ = take(slots * problem.n * kValueBytes);
    slot_outputs_ = take(slots * problem.k * kValueBytes);
  }

  int64_t bytes() const { return bytes_; }
  TileList list(std::byte* base) const {
    return {reinterpret_cast<ScheduleCounters*>(base + counters_), reinterpret_cast<TokenTile*>(base + tiles_),
            reinterpret_cast<int32_t*>(base + progress_)};
  }
  int32_t* slot_tokens(std::byte* base) const { return reinterpret_cast<int32_t*>(base + slot_tokens_); }
  float* slot_weights(std::byte* base) const { return reinterpret_cast<float*>(base + slot_weights_); }
  int32_t* pair_slots(std::byte* base) const { return reinterpret_cast<int32_t*>(base + pair_slots_); }
  std::byte* scratch(std::byte* base) const { return base + scratch_; }
  std::byte* hidden_codes(std::byte* base) const { return base + hidden_codes_; }
  std::byte* activated(std::byte* base) const { return base + activated_; }
  std::byte* slot_outputs(std::byte* base) const { return base + slot_outputs_; }

 private:
  int64_t take(int64_t bytes) { return std::exchange(bytes_, bytes_ + round_up(bytes, 256)); }

  int64_t bytes_ = 0;
  int64_t hidden_codes_ = 0;
  int64_t scratch_ = 0;
  int64_t counters_ = 0;
  int64_t tiles_ = 0;
  int64_t progress_ = 0;
  int64_t slot_tokens_ = 0;
  int64_t slot_weights_ = 0;
  int64_t pair_slots_ = 0;
  int64_t activated_ = 0;
  int64_t slot_outputs_ = 0;
};

// Where a clamp bounds the hidden values, the first product's epilogue quantizes them, and both products are one
// launch.
void fuse_fp8_quantizing(GemmChain& work, const RowCoding& coding, std::byte* hidden_codes) {
  auto& [first, second] = work.products;
  const float bound = hidden_amax(coding.input_quant, first.epilogue.activation);
  if (bound == 0 || !coding.is_fp8_codes() || coding.cols(second.k) != second.k) return;
  second.input = first.output = hidden_codes;
  second.input_stride_bytes = first.output_stride_bytes = second.k;
  first.epilogue.kind = OutputKind::kFp8Codes;
  first.epilogue.transposes_codes = coding.transposes;
  first.epilogue.code_scale = decode_e8m0(mx_scale_byte(bound, e4m3(), usual_recipe(Format::kMxfp8E4m3)));
}

// A block needs only its own values, so the first product's epilogue quantizes the hidden ones.
void fuse_block_quantizing(GemmChain& work, const RowCoding& coding, std::byte* hidden_codes) {
  auto& [first, second] = work.products;
  if (first.epilogue.hidden != HiddenPath::kSigmoidGate) return;
  second.input = first.output = hidden_codes;
  second.input_stride_bytes = first.output_stride_bytes = coding.row_bytes(second.k);
  first.epilogue.kind = OutputKind::kBlockCodes;
  work.hidden_blocks = reinterpret_cast<uint8_t*>(hidden_codes + second.input_count * second.input_stride_bytes);
}

// Odd rows are patched after each product, so then each has a launch of its own.
LaunchCode launch_products(const GemmBackend& backend, const GemmChain& work, const Problem& problem,
                           const Device& device, void* stream) {
  if (work.products[0].odd_rows.trailer == 0) return backend.launch(work, problem, device, stream);
  for (int index = 0; index < work.product_count; ++index) {
    GemmChain part = work;
    part.products = {work.products[index]};
    part.product_count = 1;
    if (const LaunchCode code = backend.launch(part, problem, device, stream)) return code;
    if (const LaunchCode code = launch_patch(part, backend.max_tile_slots, problem, device, stream)) return code;
  }
  return 0;
}

}  // namespace

// A second product's input is left as it is if the epilogue before it has quantized it.
LaunchCode multiply(const GemmBackend& backend, const GemmChain& work, const Problem& problem, const Device& device,
                    std::byte* workspace, void* stream) {
  if (!quantizes(problem)) return launch_products(backend, work, problem, device, stream);
  RowCoding coding = coding_of(backend, problem);
  const auto quantize_and_launch = [&](GemmChain part, const StaticScales& scales) {
    part.static_scales = scales;
    const LaunchCode code = quantize_input(part, coding, workspace, device, stream);
    return code != 0 ? code : launch_products(backend, part, problem, device, stream);
  };
  const auto& [first, second] = work.products;
  const StaticScales& scales = problem.static_scales;
  if (work.product_count == 1 || first.epilogue.kind != OutputKind::k16Bit) return quantize_and_launch(work, scales);
  if (const LaunchCode code = quantize_and_launch({.schedule = work.schedule, .products = {first}}, scales))
    return code;
  coding.fixed_amax = hidden_amax(problem.input_quant, first.epilogue.activation);
  return quantize_and_launch({.schedule = work.schedule, .products = {second}}, {.input = scales.hidden});
}

WorkCounts count_work(const TaskModel& task, const Problem& problem, const Device& device) {
  constexpr double kSlotsPerDecode = 40;  // Reading and decoding a weight takes as long as the MMAs of this many slots.
  const bool moe = problem.op == Op::kMoe;
  const int64_t slots = std::max<int64_t>(problem.m * (moe ? problem.slots_per_token() : 1), 1);
  const int64_t groups = std::min(slots, problem.all_groups());
  const int64_t group_slots = ceil_div(slots, groups);
  const int64_t group_tiles = ceil_div(group_slots, task.slots);
  const int64_t width = std::max<int64_t>(round_up(ceil_div(group_slots, group_tiles), 16), task.least_slots);
  const int64_t rows = moe ? problem.gate_up_shape().rows : problem.n;
  const int64_t row_tasks = round_up(ceil_div(rows, task.rows), task.cluster_ctas);
  const int64_t waves = std::max<int64_t>(ceil_div(groups * group_tiles * row_tasks, device.cores), task.busy_ctas);
  const double slot_rows = static_cast<double>(waves * task.rows) *
                           (task.weight_cost * kSlotsPerDecode + task.slot_cost * static_cast<double>(width));
  // A layer's second product is taken to fill the SMs as well as its first.
  const auto weights = static_cast<double>(problem.expert_matrices() * problem.n * problem.k);
  const double flops_per_slot_row = 2 * weights / static_cast<double>(rows);
  const int block = block_size(problem.format);
  const double weight_bytes = static_cast<double>(code_bytes(problem.format, block) + 1) / block;
  // A layer also sorts and combines, and a grouped GEMM lists its tiles.
  const int products = moe ? 2 : 1;
  const int others = moe ? 2 : problem.op == Op::kGroupedGemm ? 1 : 0;
  const bool fuses = task.makes_block_codes && suits_block_codes(problem);
  const int quantizers = !quantizes(problem) ? 0 : fuses ? 1 : products;
  return {.sm_cycles = slot_rows * (flops_per_slot_row / device.rates.mma_flops_per_cycle),
          .dram_bytes = expected_groups(problem) * weights * weight_bytes,
          .launches = static_cast<double>(products + others + quantizers)};
}

GemmParams product_of(const Packing& packing, const GroupShape& shape, const std::byte* weights, const void* input,
                      int64_t input_stride, void* output, int64_t output_stride) {
  return {.weights = weights,
          .group_bytes = packing.group_bytes(shape),
          .input = static_cast<const std::byte*>(input),
          .input_stride_bytes = input_stride * kValueBytes,
          .output = static_cast<std::byte*>(output),
          .output_stride_bytes = output_stride * kValueBytes,
          .rows = narrow(shape.rows),
          .k = narrow(shape.k),
          .has_bias = shape.has_bias,
          .epilogue = {.linear = {.dtype = shape.dtype}},
          .odd_rows = packing.odd_row_offsets != nullptr ? packing.odd_row_offsets(shape) : OddRowOffsets{}};
}

int64_t workspace_bytes(const GemmBackend& backend, const Problem& problem) { return Layout(problem, backend).bytes(); }

LaunchCode prepare(const GemmBackend& backend, const Problem& problem) {
  if (const LaunchCode code = prepare_sort()) return code;
  if (const LaunchCode code = prepare_combine()) return code;
  if (quantizes(problem)) {
    if (const LaunchCode code = prepare_quantize_input(problem.input_quant)) return code;
  }
  if (backend.packing->with_odd_rows != nullptr) {
    if (const LaunchCode code = prepare_patch(problem.dtype)) return code;
  }
  return backend.prepare();
}

LaunchCode run_gemm(const GemmBackend& backend, const Problem& problem, const Device& device, const GemmCall& call) {
  GemmChain work;
  work.products[0] = product_of(backend.packing_for(call.has_odd_rows), problem.gemm_shape(), call.weights, call.input,
                                call.input_stride, call.output, call.output_stride);
  const int64_t output_halves = dtype_bytes(call.linear.dtype) / kValueBytes;
  work.products[0].input_count = narrow(problem.m);
  work.products[0].output_stride_bytes *= output_halves;
  work.products[0].epilogue = {.kind = call.linear.is_plain(problem.dtype) ? OutputKind::k16Bit : OutputKind::kGeneral,
                               .linear = call.linear};
  if (problem.op == Op::kGemm) {
    work.schedule.dense_slots = narrow(problem.m);
    work.schedule.dense_tile_slots = even_tile_slots(narrow(problem.m), backend.max_tile_slots);
    work.scratch = Layout(problem, backend).scratch(call.workspace);
  } else {
    work.schedule.list = Layout(problem, backend).list(call.workspace);
    const GroupsParams groups{.sizes = call.group_sizes,
                              .groups = narrow(problem.groups),
                              .slots = narrow(problem.m),
                              .max_tile_slots = backend.max_tile_slots,
                              .list = work.schedule.list,
                              .output = static_cast<uint16_t*>(call.output),
                              .output_stride = call.output_stride * output_halves,
                              .output_cols = narrow(problem.n * output_halves)};
    if (const LaunchCode code = launch_list_groups(groups, device, call.stream)) return code;
  }
  return multiply(backend, work, problem, device, call.workspace, call.stream);
}

LaunchCode run_moe(const GemmBackend& backend, const Problem& problem, const Device& device, const MoeCall& call) {
  const Layout layout(problem, backend);
  const SortParams sort{.ids = call.topk_ids,
                        .ids_dtype = call.ids_dtype,
                        .tokens = narrow(problem.m),
                        .top_k = narrow(problem.top_k),
                        .experts = narrow(problem.groups),
                        .shared_experts = narrow(problem.shared_experts),
                        .max_tile_slots = backend.max_tile_slots,
                        .list = layout.list(call.workspace),
                        .slot_tokens = layout.slot_tokens(call.workspace),
                        .pair_slots = layout.pair_slots(call.workspace),
                        .pair_weights = call.topk_weights,
                        .slot_weights = call.activation.weighs_input ? layout.slot_weights(call.workspace) : nullptr};
  if (const LaunchCode code = launch_sort(sort, device, call.stream)) return code;

  std::byte* const activated = layout.activated(call.workspace);
  std::byte* const slot_outputs = layout.slot_outputs(call.workspace);
  GemmChain work{.schedule = {.list = sort.list}, .product_count = 2};
  work.products = {product_of(backend.packing_for(call.has_odd_rows), problem.gate_up_shape(), call.gate_up, call.input,
                              call.input_stride, activated, problem.n),
                   product_of(backend.packing_for(call.has_odd_rows), problem.down_shape(), call.down, activated,
                              problem.n, slot_outputs, problem.k)};
  work.products[0].input_rows = sort.slot_tokens;
  work.products[0].input_count = sort.tokens;
  work.products[1].input_count = narrow(problem.m * problem.slots_per_token());
  work.products[0].epilogue.hidden = hidden_path_of(call.activation);
  work.products[0].epilogue.activation = call.activation;
  work.products[0].epilogue.slot_weights = sort.slot_weights;
  if (!call.has_odd_rows) {
    const auto fuse = may_make_block_codes(backend, problem) ? fuse_block_quantizing : fuse_fp8_quantizing;
    fuse(work, coding_of(backend, problem), layout.hidden_codes(call.workspace));
  }
  if (const LaunchCode code = multiply(backend, work, problem, device, call.workspace, call.stream)) return code;

  const CombineParams combine{.slot_outputs = slot_outputs,
                              .pair_slots = sort.pair_slots,
                              .pair_weights = call.activation.weighs_input ? nullptr : call.topk_weights,
                              .shared_weights = call.shared_weights,
                              .output = static_cast<std::byte*>(call.output),
                              .output_stride_bytes = call.output_stride * kValueBytes,
                              .tokens = sort.tokens,
                              .top_k = sort.top_k,
                              .shared_experts = sort.shared_experts,
                              .hidden = narrow(problem.k),
                              .adds_to_output = call.adds_to_output};
  return launch_combine(combine, problem.dtype, device, call.stream);
}

}  // namespace blockscale::cuda
