#include "kernels/cuda/driver.h"

#include <utility>

#include "kernels/cuda/combine.h"
#include "kernels/cuda/sort.h"

namespace blockscale::cuda {
namespace {

constexpr int64_t kValueBytes = 2;

// Within the limits, every count fits: see base/limits.h.
constexpr int32_t narrow(int64_t count) { return static_cast<int32_t>(count); }

// Offsets into the workspace.
class Layout {
 public:
  Layout(const Problem& problem, int32_t max_tile_slots) {
    if (problem.op == Op::kGemm) return;
    const int64_t slots = problem.op == Op::kMoe ? problem.m * problem.slots_per_token() : problem.m;
    const int64_t tiles = most_tiles(slots, problem.all_groups(), max_tile_slots);
    counters_ = take(sizeof(ScheduleCounters));
    tiles_ = take(tiles * int64_t{sizeof(TokenTile)});
    progress_ = take(tiles * int64_t{sizeof(int32_t)});
    if (problem.op != Op::kMoe) return;
    slot_tokens_ = take(slots * int64_t{sizeof(int32_t)});
    pair_slots_ = take(problem.m * problem.top_k * int64_t{sizeof(int32_t)});
    activated_ = take(slots * problem.n * kValueBytes);
    slot_outputs_ = take(slots * problem.k * kValueBytes);
  }

  int64_t bytes() const { return bytes_; }
  TileList list(std::byte* base) const {
    return {reinterpret_cast<ScheduleCounters*>(base + counters_), reinterpret_cast<TokenTile*>(base + tiles_),
            reinterpret_cast<int32_t*>(base + progress_)};
  }
  int32_t* slot_tokens(std::byte* base) const { return reinterpret_cast<int32_t*>(base + slot_tokens_); }
  int32_t* pair_slots(std::byte* base) const { return reinterpret_cast<int32_t*>(base + pair_slots_); }
  std::byte* activated(std::byte* base) const { return base + activated_; }
  std::byte* slot_outputs(std::byte* base) const { return base + slot_outputs_; }

 private:
  int64_t take(int64_t bytes) { return std::exchange(bytes_, bytes_ + round_up(bytes, 256)); }

  int64_t bytes_ = 0;
  int64_t counters_ = 0;
  int64_t tiles_ = 0;
  int64_t progress_ = 0;
  int64_t slot_tokens_ = 0;
  int64_t pair_slots_ = 0;
  int64_t activated_ = 0;
  int64_t slot_outputs_ = 0;
};

}  // namespace

Product product_of(const Packing& packing, const GroupShape& shape, const std::byte* weights, const void* input,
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
          .gated = shape.gated};
}

int64_t workspace_bytes(const Multiplier& multiplier, const Problem& problem) {
  return Layout(problem, multiplier.max_tile_slots).bytes();
}

LaunchCode prepare(const Multiplier& multiplier) {
  if (const LaunchCode code = prepare_sort()) return code;
  if (const LaunchCode code = prepare_combine()) return code;
  return multiplier.prepare();
}

LaunchCode run_gemm(const Multiplier& multiplier, const Problem& problem, const Device& device, const GemmCall& call) {
  Work work;
  work.products[0] = product_of(*multiplier.packing, problem.gemm_shape(), call.weights, call.input, call.input_stride,
                                call.output, call.output_stride);
  if (problem.op == Op::kGemm) {
    work.schedule.dense_slots = narrow(problem.m);
    work.schedule.dense_tile_slots = even_tile_slots(narrow(problem.m), multiplier.max_tile_slots);
  } else {
    work.schedule.list = Layout(problem, multiplier.max_tile_slots).list(call.workspace);
    const GroupsParams groups{.sizes = call.group_sizes,
                              .groups = narrow(problem.groups),
                              .slots = narrow(problem.m),
                              .max_tile_slots = multiplier.max_tile_slots,
                              .list = work.schedule.list,
                              .output = static_cast<uint16_t*>(call.output),
                              .output_stride = call.output_stride,
                              .output_cols = narrow(problem.n)};
    if (const LaunchCode code = launch_list_groups(groups, device, call.stream)) return code;
  }
  return multiplier.launch(work, problem, device, call.stream);
}

LaunchCode run_moe(const Multiplier& multiplier, const Problem& problem, const Device& device, const MoeCall& call) {
  const Layout layout(problem, multiplier.max_tile_slots);
  const SortParams sort{.ids = call.topk_ids,
                        .ids_dtype = call.ids_dtype,
                        .tokens = narrow(problem.m),
                        .top_k = narrow(problem.top_k),
                        .experts = narrow(problem.groups),
                        .shared_experts = narrow(problem.shared_experts),
                        .max_tile_slots = multiplier.max_tile_slots,
                        .list = layout.list(call.workspace),
                        .slot_tokens = layout.slot_tokens(call.workspace),
                        .pair_slots = layout.pair_slots(call.workspace)};
  if (const LaunchCode code = launch_sort(sort, device, call.stream)) return code;

  std::byte* const activated = layout.activated(call.workspace);
  std::byte* const slot_outputs = layout.slot_outputs(call.workspace);
  Work work{.schedule = {.list = sort.list}, .product_count = 2, .swiglu = call.swiglu};
  work.products = {
      product_of(*multiplier.packing, problem.gate_up_shape(), call.gate_up, call.input, call.input_stride, activated,
                 problem.n),
      product_of(*multiplier.packing, problem.down_shape(), call.down, activated, problem.n, slot_outputs, problem.k)};
  work.products[0].input_rows = sort.slot_tokens;
  if (const LaunchCode code = multiplier.launch(work, problem, device, call.stream)) return code;

  const CombineParams combine{.slot_outputs = slot_outputs,
                              .pair_slots = sort.pair_slots,
                              .pair_weights = call.topk_weights,
                              .output = static_cast<std::byte*>(call.output),
                              .output_stride_bytes = call.output_stride * kValueBytes,
                              .tokens = sort.tokens,
                              .top_k = sort.top_k,
                              .shared_experts = sort.shared_experts,
                              .hidden = narrow(problem.k)};
  return launch_combine(combine, problem.dtype, device, call.stream);
}

}  // namespace blockscale::cuda
