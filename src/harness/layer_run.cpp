#include "harness/layer_run.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>

#include "base/parallel.h"
#include "harness/checks.h"

namespace blockscale {
namespace {

Buffer copy_to(const Device& device, const void* data, int64_t bytes) {
  Buffer buffer(device, bytes);
  copy_bytes(device, buffer.data(), data, bytes);
  return buffer;
}

template <class T>
Buffer copy_to(const Device& device, const std::vector<T>& values) {
  return copy_to(device, values.data(), std::ssize(values) * int64_t{sizeof(T)});
}

template <class Bits>
bool holds_poison(const HiddenStates& states) {
  std::atomic<bool> found = false;
  parallel_for(states.tokens, [&](int64_t token, int) {
    const Bits* const row = states.values.as<Bits>() + token * states.hidden;
    if (std::count(row, row + states.hidden, std::numeric_limits<Bits>::max()) > 0) found = true;
  });
  return found;
}

}  // namespace

int64_t source_bytes(const Expert& expert) {
  int64_t bytes = 0;
  for (const ScaledMatrix& matrix : {expert.gate.weight, expert.up.weight, expert.down.weight}) {
    bytes += stored_bytes(matrix.format, matrix.rows, matrix.cols);
  }
  return bytes;
}

LayerRun::LayerRun(const Layer& layer, const Device& device, Timer& timer, const HiddenStates& input,
                   std::vector<Routing> routings, InputQuant input_quant)
    : layer_(layer),
      device_(device),
      timer_(timer),
      routings_(std::move(routings)),
      reference_(layer, input, routings_.front(), input_quant),
      output_(input.dtype, input.tokens, input.hidden),
      device_input_(copy_to(device, input.values.data(), input.values.bytes())),
      device_output_(device, input.values.bytes()) {
  for (const Routing& routing : routings_) {
    device_routings_.push_back(
        {copy_to(device, routing.ids), copy_to(device, routing.weights), copy_to(device, routing.shared_weights)});
  }
}

void LayerRun::call(const MoePlan& plan, const PackedWeights& weights, const DeviceRouting& routing,
                    void* stream) const {
  plan.run(weights,
           {.tokens = output_.tokens,
            .input = device_input_.data(),
            .output = device_output_.data(),
            .topk_ids = routing.ids.data(),
            .topk_weights = routing.weights.as<float>(),
            .workspace = {workspace_.data(), workspace_.bytes()},
            .stream = stream,
            .shared_weights = routing.shared_weights.bytes() > 0 ? routing.shared_weights.as<float>() : nullptr});
}

void LayerRun::run(const MoePlan& plan, const PackedWeights& weights) {
  reference_.compute_for(weights);
  if (const int64_t bytes = plan.workspace_bytes(output_.tokens); bytes > workspace_.bytes()) {
    workspace_ = {};
    workspace_ = Buffer(device_, bytes);
  }
  for (const Buffer* buffer : {&workspace_, &device_output_}) {
    if (buffer->bytes() > 0) timer_.fill(buffer->data(), kPoison, buffer->bytes());
  }
  call(plan, weights, device_routings_.front(), nullptr);
  copy_bytes(device_, output_.values.data(), device_output_.data(), device_output_.bytes());
  const bool unwritten =
      output_.dtype == DType::kF32 ? holds_poison<uint32_t>(output_) : holds_poison<uint16_t>(output_);
  rel_error_ = unwritten ? std::numeric_limits<double>::infinity() : reference_.error_of(output_);
}

Timing LayerRun::time(const MoePlan& plan, WeightCopies& copies, const Repeats& repeats) {
  if (output_.tokens == 0) return {};
  const int64_t count = make_copies(copies);
  const int64_t routings = std::ssize(routings_);
  // Neighbouring calls share neither weights nor routing, and a cycle holds every pair of the two.
  const TimedCall work = [&](int64_t index, void* stream) {
    call(plan, copies[index % count], device_routings_[(index / count + index % count) % routings], stream);
  };
  const Timing timing = timer_.time(count * routings, work, repeats);
  for (const int64_t token : reference_.tokens()) {
    const int64_t offset = token * output_.row_bytes();
    copy_bytes(device_, output_.values.data() + offset, device_output_.data() + offset, output_.row_bytes());
  }
  rel_error_ = std::max(rel_error_, reference_.error_of(output_));
  return timing;
}

double LayerRun::flops() const {
  const MoeShape& shape = layer_.desc.shape;
  const int64_t slots = std::ranges::count_if(routings_.front().ids, [](int32_t id) { return id >= 0; });
  const auto widths = static_cast<double>(slots * shape.intermediate + output_.tokens * shape.shared_intermediate);
  return 2 * widths * static_cast<double>(matrices_per_expert(layer_.desc.activation.gated) * shape.hidden);
}

Floor LayerRun::measure_floor(WeightCopies& copies, const MmaProbe* probe) {
  if (output_.tokens == 0) return {};
  Floor floor{.multiply_us = flops() / timer_.flops_per_us(probe)};
  const int64_t bytes = std::min(weight_bytes(), copies.front().bytes);
  if (bytes == 0) return floor;
  const int64_t count = make_copies(copies);
  const int64_t stride = round_up(bytes, kBufferAlignment);
  const int64_t windows = std::clamp<int64_t>(copies.front().bytes / stride, 1, 2 * std::ssize(routings_));
  floor.read_us = timer_.median_us(count * windows, [&](int64_t index, void* stream) {
    timer_.read(copies[index % count].data + index / count * stride, bytes, stream);
  });
  return floor;
}

double LayerRun::routed_experts_in_use() const {
  int64_t sum = 0;
  for (const Routing& routing : routings_) sum += experts_in_use({&routing, 1}, layer_.desc.shape.experts);
  return static_cast<double>(sum) / static_cast<double>(routings_.size());
}

int64_t LayerRun::bytes_in_use(double routed_experts) const {
  const int64_t shared = layer_.desc.shape.shared_intermediate > 0 ? source_bytes(layer_.experts.back()) : 0;
  return shared + std::llround(routed_experts * static_cast<double>(source_bytes(layer_.experts.front())));
}

// Returns how many copies keep the cache cold, or as many as there is room for.
int64_t LayerRun::make_copies(WeightCopies& copies) const {
  constexpr int64_t kMostCopies = 64;
  const ColdCachePolicy policy = timer_.cold_cache_policy();
  const auto experts = static_cast<double>(experts_in_use(routings_, layer_.desc.shape.experts));
  const int64_t wanted = ceil_div(policy.bytes_between_uses, std::max<int64_t>(bytes_in_use(experts), 1));
  const int64_t room = std::max(std::ssize(copies), 1 + policy.spare_bytes / copies.front().bytes);
  const int64_t count = std::min(std::clamp(wanted, policy.least_copies, kMostCopies), room);
  while (std::ssize(copies) < count) {
    const PackedWeights& first = copies.front();
    Buffer copy = copy_to(device_, first.data, first.bytes);
    copies.push_back(
        {first.problem, first.ordinal, first.packing, copy.data(), first.bytes, std::move(copy), first.annex});
  }
  return count;
}

}  // namespace blockscale
