#include "checkpoint/model/expert_tensors.h"

#include <algorithm>
#include <utility>

#include "base/checked.h"
#include "base/limits.h"
#include "checkpoint/model/numbered_experts.h"

namespace blockscale {
namespace {

void check_shape(const Weight& weight, const Shape& wanted) {
  if (weight.shape() != wanted) {
    fail_tensor(*weight.elements, "is {} and so holds a weight of {}, but the layer needs {}",
                weight.elements->describe(), to_string(weight.shape()), to_string(wanted));
  }
}

// Gate and up are twice as long as down is wide, so their shapes tell the way that they lie. That is as well, since
// transformers has turned Qwen3-VL's round.
bool are_transposed(const StackLayout& layout, const Weight& inward, const Weight& down) {
  if (!layout.gate_up.empty()) {
    if (inward.rows == 2 * down.cols && inward.cols == down.rows) return false;
    if (inward.cols == 2 * down.rows && inward.rows == down.cols) return true;
  }
  return layout.transposed && (inward.can_transpose() || !inward.plain_is_transposed());
}

void transpose(Weight& stack) {
  if (!stack.can_transpose()) {
    fail(Status::kUnsupported,
         "{} has its blocks along the outputs, but a product needs them along the inputs; dequantize the model and "
         "quantize it again",
         where(*stack.elements));
  }
  if (stack.format && stack.rows % block_size(*stack.format) != 0) {
    fail(Status::kUnsupported, "{} has K = {}, but {} needs a multiple of {}", where(*stack.elements), stack.rows,
         name_of(*stack.format), block_size(*stack.format));
  }
  stack.transpose();
}

}  // namespace

void check_shape(const Tensor* tensor, const Shape& wanted) {
  if (tensor != nullptr && (tensor->shape != wanted || !tensor->holds_floats())) {
    fail(tensor->holds_floats() ? Status::kBadFile : Status::kUnsupported,
         "{} is {}, but the layer needs {} in BF16, F16 or F32", where(*tensor), tensor->describe(), to_string(wanted));
  }
}

Strided Projection::bias_rows() const {
  return Strided::in_stack(bias->bytes.data(), index, weight.rows, 1, dtype_bytes(bias->float_dtype())).slice(rows);
}

ExpertReader::ExpertReader(const Shards& shards, const Config& config, std::span<const Declaration> declarations,
                           const LayerName& layer)
    : shards_(shards),
      config_(config),
      declarations_(declarations),
      layer_(layer),
      numbered_experts_(find_numbered_experts(shards, config, layer.prefix).count),
      family_(find_family(config, shards, layer)) {}

const Tensor* ExpertReader::take(const std::string& name) { return *taken_.insert(shards_.find(name)).first; }

Weight ExpertReader::take_weight(const std::string& name) {
  Weight weight = describe_weight(shards_, declarations_, name);
  for (const Tensor* tensor : weight.tensors()) taken_.insert(tensor);
  for (const Tensor* tensor : weight.activation_scales) {
    taken_.insert(tensor);
    ignored_.push_back(tensor);
  }
  return weight;
}

// One bias, or the config, calls for all of them.
const Tensor* ExpertReader::take_bias(const Weight& weight) {
  if (!has_bias_) {
    const auto is_bias = [&](const Tensor* tensor) {
      const std::string& found = tensor->name;
      if (!found.ends_with("bias") || found.ends_with("_norm.bias") || found.ends_with("correction_bias")) return false;
      return !layer_.is_moe || found.ends_with("_exps.bias") || found.starts_with(layer_.prefix + "experts.");
    };
    has_bias_ = family_.has(Trait::kBiases) || (!layer_.is_moe && config_.flag("mlp_bias").value_or(false)) ||
                std::ranges::any_of(shards_.starting_with(layer_.prefix), is_bias);
  }
  if (!*has_bias_) return nullptr;
  Shape wanted = weight.shape();
  wanted.pop_back();
  check_shape(&shards_.at(bias_name(weight.name)), wanted);
  return take(bias_name(weight.name));
}

void ExpertReader::note_sizes(const Weight& inward, int64_t width) {
  check_range(inward.cols, 1, kMaxDimension, where(*inward.elements) + ": K", Status::kBadFile);
  check_range(width, 1, kMaxDimension, where(*inward.elements) + ": N", Status::kBadFile);
  if (hidden_ == 0) hidden_ = inward.cols;
}

const ExpertNames& ExpertReader::names_under(const std::string& prefix) {
  const auto parts_present = [&](const ExpertNames& names) {
    return std::ranges::count_if(names, [&](std::string_view part) {
      return !shards_.starting_with(fmt::format("{}{}.", prefix, part)).empty();
    });
  };
  const auto* best = std::ranges::max_element(kExpertNames, {}, parts_present);
  if (parts_present(*best) > 0) names_ = best;
  return *names_;
}

ExpertTensors ExpertReader::read_expert(const std::string& prefix, const ExpertNames& names, int64_t width) {
  ExpertTensors expert;
  for (const std::string_view part : std::span(names).last(matrices_per_expert(family_.activation.gated))) {
    Weight weight = take_weight(fmt::format("{}{}.weight", prefix, part));
    if (width == 0) note_sizes(weight, width = weight.rows);
    check_shape(weight, part != names.back() ? Shape{width, hidden_} : Shape{hidden_, width});
    const RowRange rows{0, 1, weight.rows};
    const Tensor* bias = take_bias(weight);
    expert.push_back({std::move(weight), 0, rows, bias});
  }
  return expert;
}

// Quark takes gpt-oss's stacks apart by expert, and leaves gate and up interleaved.
ExpertTensors ExpertReader::read_joined_expert(const std::string& prefix, int64_t width) {
  const Weight gate_up = take_weight(prefix + "gate_up_proj.weight");
  const Weight down = take_weight(prefix + "down_proj.weight");
  if (width == 0) note_sizes(gate_up, width = gate_up.rows / 2);
  check_shape(gate_up, {2 * width, hidden_});
  check_shape(down, {hidden_, width});
  const Tensor* bias = take_bias(gate_up);
  return {{gate_up, 0, {0, 2, width}, bias},
          {gate_up, 0, {1, 2, width}, bias},
          {down, 0, {0, 1, hidden_}, take_bias(down)}};
}

std::vector<ExpertTensors> ExpertReader::read_numbered(const std::string& module, int64_t count) {
  const bool is_joined = family_.stacks == &kGptOssStacks && has_weight(shards_, module + ".0.gate_up_proj.weight");
  for (const Tensor* tensor : shards_.starting_with(module + ".")) {
    if ((!is_joined && tensor->name.find(".gate_up_proj.") != std::string::npos) ||
        holds_unknown_codes(shards_, *tensor)) {
      fail(Status::kUnsupported, "{} holds experts in a layout that is not supported", where(*tensor));
    }
  }
  std::vector<ExpertTensors> experts;
  for (int64_t expert = 0; expert < std::max<int64_t>(count, 1); ++expert) {
    const std::string prefix = fmt::format("{}.{}.", module, expert);
    const int64_t width = experts.empty() ? 0 : experts[0][0].rows.count;
    experts.push_back(is_joined ? read_joined_expert(prefix, width) : read_expert(prefix, names_under(prefix), width));
  }
  return experts;
}

Weight ExpertReader::take_stack(std::string_view name) {
  Weight weight = take_weight(layer_.prefix + std::string(name));
  if (weight.stack.empty()) {
    fail_tensor(*weight.elements, "is {}, but must be a stack with a matrix for each expert",
                weight.elements->describe());
  }
  check_range(weight.count(), 1, kMaxExperts, where(*weight.elements) + ": the number of experts", Status::kBadFile);
  return weight;
}

std::vector<ExpertTensors> ExpertReader::read_stacks(const StackLayout& layout) {
  std::vector<Weight> stacks;
  for (const std::string_view name : layout.names()) {
    if (!name.empty()) stacks.push_back(take_stack(name));
  }
  if (are_transposed(layout, stacks.front(), stacks.back())) std::ranges::for_each(stacks, transpose);
  const int64_t count = stacks.front().count();
  const int64_t parts = layout.gate_up.empty() ? 1 : 2;
  const int64_t width = stacks.front().rows / parts;
  note_sizes(stacks.front(), width);

  std::vector<ExpertTensors> experts(count);
  for (const Weight& stack : stacks) {
    const bool is_down = &stack == &stacks.back();
    check_shape(stack, is_down ? Shape{count, hidden_, width} : Shape{count, parts * width, hidden_});
    const Tensor* bias = take_bias(stack);
    for (int64_t part = 0; part < (is_down ? 1 : parts); ++part) {
      RowRange rows = layout.interleaves ? RowRange{part, parts, width} : RowRange{part * width, 1, width};
      if (is_down) rows = {0, 1, hidden_};
      for (int64_t expert = 0; expert < count; ++expert) experts[expert].push_back({stack, expert, rows, bias});
    }
  }
  return experts;
}

std::vector<ExpertSet> ExpertReader::read_sets() {
  std::vector<ExpertSet> sets;
  const auto add = [&](ExpertSet set, int64_t numbered) {
    set.experts = set.stored != nullptr ? read_stacks(*set.stored) : read_numbered(set.module, numbered);
    sets.push_back(std::move(set));
  };
  add({layer_.prefix + "experts", find_stacks(shards_, layer_, family_), family_.stacks}, numbered_experts_);
  if (const StackLayout* const shared = family_.shared_stacks) {
    const std::string module = layer_.prefix + "shared_experts";
    int64_t numbered = 0;
    while (!shards_.starting_with(fmt::format("{}.{}.", module, numbered)).empty()) ++numbered;
    const bool is_as_in_memory = has_weight(shards_, layer_.prefix + std::string(kUsualSharedStacks.down));
    const StackLayout* const stored = is_as_in_memory ? &kUsualSharedStacks : shared;
    add({module, numbered == 0 ? stored : nullptr, shared}, numbered);
  }
  return sets;
}

}  // namespace blockscale
