#include "kernels/cuda/backward/pipeline.h"

#include <algorithm>
#include <utility>

#include "arch/buffer.h"
#include "kernels/cuda/backward/slots.h"
#include "kernels/cuda/moe/combine.h"
#include "kernels/cuda/moe/counts.h"
#include "kernels/cuda/moe/pipeline.h"
#include "kernels/cuda/moe/quantize_rows.h"
#include "kernels/cuda/moe/sort.h"

namespace blockscale::cuda {
namespace {

constexpr int64_t slots_of(const Problem& problem) {
  return problem.m * (problem.op == Op::kMoeBackward ? problem.slots_per_token() : 1);
}

// The workspace's arrays. With a null base only `bytes` means anything.
class Arrays {
  std::byte* base_;

 public:
  Arrays(const Problem& problem, std::byte* base) : base_(base) {
    const int64_t slots = slots_of(problem);
    if (problem.op == Op::kMoeBackward && problem.input_quant != InputQuant::kAsGiven) {
      const auto staged = [&](bool as_codes) {
        return RowCoding{problem.input_quant, problem.dtype, as_codes, as_codes}.bytes(problem.m, problem.k);
      };
      take<std::byte>(std::max(staged(false), staged(true)));
    }
    const int64_t tiles = most_tiles(slots, problem.all_groups(), kSlotStep);
    list = {take<ScheduleCounters>(1), take<TokenTile>(tiles), take<int32_t>(tiles)};
    if (problem.op != Op::kMoeBackward) return;
    forward_list = {take<ScheduleCounters>(1), take<TokenTile>(tiles), take<int32_t>(tiles)};
    slot_tokens = take<int32_t>(slots);
    pair_slots = take<int32_t>(problem.m * problem.top_k);
    products = take<std::byte>(slots * problem.gate_up_shape().rows * kValueBytes);
    hidden = take<std::byte>(slots * problem.n * kValueBytes);
    rows = take<std::byte>(slots * problem.k * kValueBytes);
  }

  int64_t bytes = 0;
  TileList list;
  TileList forward_list;
  int32_t* slot_tokens = nullptr;
  int32_t* pair_slots = nullptr;
  std::byte* products = nullptr;  // Gate and up, and then their gradients.
  std::byte* hidden = nullptr;    // The hidden values' gradients.
  std::byte* rows = nullptr;      // Each slot's copy of the output's gradient, and then its term of the input's.

 private:
  template <class T>
  T* take(int64_t count) {
    const int64_t offset = std::exchange(bytes, bytes + round_up(count * int64_t{sizeof(T)}, kBufferAlignment));
    return base_ != nullptr ? reinterpret_cast<T*>(base_ + offset) : nullptr;
  }
};

// Its input and output are contiguous.
TransposedParams transposed_of(const TransposedBackend& backend, const Packing& packing, const Problem& problem,
                               const TileList& list, const GroupShape& shape, const std::byte* weights,
                               const void* input, void* output) {
  return {.schedule = {.list = list},
          .shape = shape,
          .weights = weights,
          .group_bytes = packing.group_bytes(shape),
          .input = static_cast<const std::byte*>(input),
          .input_stride_bytes = shape.rows * kValueBytes,
          .output = static_cast<std::byte*>(output),
          .output_stride_bytes = shape.k * kValueBytes,
          .slots = narrow(slots_of(problem)),
          .most_tiles = narrow(most_tiles(slots_of(problem), problem.all_groups(), backend.max_tile_slots))};
}

// Sorts the slots, and computes gate and up again, with the forward pass's own kernel.
LaunchCode recompute(const TransposedBackend& backend, Problem problem, const Device& device,
                     const MoeBackwardCall& call, const Arrays& arrays) {
  const MoeCall& layer = call.layer;
  const GemmBackend& forward = *call.products;
  SortParams sort{.ids = layer.topk_ids,
                  .ids_dtype = layer.ids_dtype,
                  .tokens = narrow(problem.m),
                  .top_k = narrow(problem.top_k),
                  .experts = narrow(problem.groups),
                  .shared_experts = narrow(problem.shared_experts),
                  .max_tile_slots = backend.max_tile_slots,
                  .list = arrays.list,
                  .slot_tokens = arrays.slot_tokens,
                  .pair_slots = arrays.pair_slots};
  if (const LaunchCode code = launch_sort(sort, device, layer.stream)) return code;
  // Sorting again gives each expert the same range of slots, cut into that kernel's tiles.
  if (forward.max_tile_slots != backend.max_tile_slots) {
    sort.max_tile_slots = forward.max_tile_slots;
    sort.list = arrays.forward_list;
    if (const LaunchCode code = launch_sort(sort, device, layer.stream)) return code;
  }
  const GroupShape shape = problem.gate_up_shape();
  GemmChain work{.schedule = {.list = sort.list}};
  work.products[0] = product_of(forward.packing_for(layer.has_odd_rows), shape, layer.gate_up, layer.input,
                                layer.input_stride, arrays.products, shape.rows);
  work.products[0].input_rows = arrays.slot_tokens;
  work.products[0].input_count = sort.tokens;
  problem.op = Op::kMoe;
  return multiply(forward, work, problem, device, layer.workspace, layer.stream);
}

}  // namespace

int64_t backward_workspace_bytes(const Problem& problem) { return Arrays(problem, nullptr).bytes; }

LaunchCode run_backward(const TransposedBackend& backend, const Packing& packing, const Problem& problem,
                        const Device& device, const GemmBackwardCall& call) {
  TransposedParams params = transposed_of(backend, packing, problem, Arrays(problem, call.workspace).list,
                                          problem.gemm_shape(), call.weights, call.grad_output, call.grad_input);
  params.input_stride_bytes = call.grad_output_stride * kValueBytes;
  params.output_stride_bytes = call.grad_input_stride * kValueBytes;
  if (call.group_sizes == nullptr) {
    params.schedule = {.dense_slots = params.slots,
                       .dense_tile_slots = even_tile_slots(params.slots, backend.max_tile_slots)};
    params.most_tiles = params.schedule.tile_count();
  } else {
    const GroupsParams groups{.sizes = call.group_sizes,
                              .groups = narrow(problem.groups),
                              .slots = params.slots,
                              .max_tile_slots = backend.max_tile_slots,
                              .list = params.schedule.list,
                              .output = static_cast<uint16_t*>(call.grad_input),
                              .output_stride = call.grad_input_stride,
                              .output_cols = narrow(problem.k)};
    if (const LaunchCode code = launch_list_groups(groups, device, call.stream)) return code;
  }
  return backend.launch(params, device, call.stream);
}

LaunchCode run_backward(const TransposedBackend& backend, const Packing& packing, const Problem& problem,
                        const Device& device, const MoeBackwardCall& call) {
  const MoeCall& layer = call.layer;
  const Arrays arrays(problem, layer.workspace);
  const TransposedParams down = transposed_of(backend, packing, problem, arrays.list, problem.down_shape(), layer.down,
                                              arrays.rows, arrays.hidden);
  const TransposedParams gate_up = transposed_of(backend, packing, problem, arrays.list, problem.gate_up_shape(),
                                                 layer.gate_up, arrays.products, arrays.rows);
  const bool has_two_scales = problem.gated && has_global_scale(problem.format);
  const SlotsParams slots{
      .tokens = narrow(problem.m),
      .top_k = narrow(problem.top_k),
      .experts = narrow(problem.groups),
      .shared_experts = narrow(problem.shared_experts),
      .hidden = narrow(problem.k),
      .intermediate = narrow(problem.n),
      .dtype = problem.dtype,
      .call = call,
      .pair_slots = arrays.pair_slots,
      .rows = arrays.rows,
      .products = arrays.products,
      .hidden_grads = arrays.hidden,
      .down_biases = {problem.has_bias ? layer.down + backend.term_offsets(down.shape).biases : nullptr,
                      down.group_bytes},
      .global_scales = {has_two_scales ? layer.gate_up + backend.term_offsets(gate_up.shape).global_scales : nullptr,
                        gate_up.group_bytes}};
  const CombineParams combine{.slot_outputs = arrays.rows,
                              .pair_slots = arrays.pair_slots,
                              .output = static_cast<std::byte*>(layer.output),
                              .output_stride_bytes = layer.output_stride * kValueBytes,
                              .tokens = slots.tokens,
                              .top_k = slots.top_k,
                              .shared_experts = slots.shared_experts,
                              .hidden = slots.hidden,
                              .adds_to_output = layer.adds_to_output};
  if (const LaunchCode code = recompute(backend, problem, device, call, arrays)) return code;
  if (const LaunchCode code = launch_spread(slots, device)) return code;
  if (const LaunchCode code = backend.launch(down, device, layer.stream)) return code;
  if (const LaunchCode code = launch_activation_backward(slots, device)) return code;
  if (const LaunchCode code = backend.launch(gate_up, device, layer.stream)) return code;
  return launch_combine(combine, problem.dtype, device, layer.stream);
}

}  // namespace blockscale::cuda
