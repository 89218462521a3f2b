#include "checkpoint/model/layer_tensors.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "base/checked.h"
#include "base/limits.h"
#include "checkpoint/model/module_names.h"
#include "checkpoint/model/module_rules.h"
#include "checkpoint/model/numbered_experts.h"

namespace blockscale {
namespace {

// The MLPs of these, and the dense ones of the MoE families, are known to be gated and as wide as the config says.
constexpr std::array<std::string_view, 4> kGatedModels{"llama", "mistral", "qwen2", "qwen3"};

void check_shape(const Tensor* tensor, const Shape& wanted) {
  if (tensor != nullptr && (tensor->shape != wanted || !tensor->holds_floats())) {
    fail(tensor->holds_floats() ? Status::kBadFile : Status::kUnsupported,
         "{} is {}, but the layer needs {} in BF16, F16 or F32", where(*tensor), tensor->describe(), to_string(wanted));
  }
}

void check_shape(const Weight& weight, const Shape& wanted) {
  if (weight.shape() != wanted) {
    fail_tensor(*weight.elements, "is {} and so holds a weight of {}, but the layer needs {}",
                weight.elements->describe(), to_string(weight.shape()), to_string(wanted));
  }
}

std::array<std::string_view, 2> router_modules(const Shards& shards, const Family& family) {
  return shards.is_gguf() ? std::array{gguf_names::kRouter, std::string_view()} : family.router_modules;
}

std::string choice_bias_name(const Shards& shards, const Family& family, const LayerName& layer) {
  if (!shards.is_gguf()) return layer.prefix + std::string(family.choice_bias);
  return layer.prefix.substr(0, layer.prefix.size() - gguf_names::kLayer.size()) + std::string(gguf_names::kChoiceBias);
}

class LayerReader {
 public:
  LayerReader(const Shards& shards, const Config& config, std::span<const Declaration> declarations,
              const LayerName& name)
      : shards_(shards),
        config_(config),
        declarations_(declarations),
        name_(name),
        numbered_experts_(find_numbered_experts(shards, config, name.prefix).count),
        family_(find_family(config, shards, name)) {}

  LayerTensors read() && {
    layer_.family = &family_;
    if (name_.is_moe) {
      read_routed_experts();
      read_shared_expert();
      read_router();
    } else {
      layer_.shape.experts = 1;
      if (!shards_.is_gguf()) refuse_other_mlps();
      read_expert("", shards_.is_gguf() ? gguf_names::kDense : names_under(""), 0);
    }
    check_config();
    for (const std::string_view name :
         shards_.is_gguf() ? gguf_names::kPrecedingNorm : std::array{kPrecedingNorm, std::string_view()}) {
      if (const Tensor* norm = take(name)) layer_.ignored.push_back(norm);
    }
    refuse_the_rest();
    return std::move(layer_);
  }

 private:
  std::string full(std::string_view name) const { return name_.prefix + std::string(name); }

  const Tensor* take(std::string_view name) {
    const Tensor* tensor = name.empty() ? nullptr : shards_.find(full(name));
    taken_.insert(tensor);
    return tensor;
  }

  Weight take_weight(std::string_view name) {
    Weight weight = describe_weight(shards_, declarations_, full(name));
    for (const Tensor* tensor : weight.tensors()) taken_.insert(tensor);
    for (const Tensor* tensor : weight.activation_scales) {
      taken_.insert(tensor);
      layer_.ignored.push_back(tensor);
    }
    return weight;
  }

  // One bias, or the config, calls for all of them.
  const Tensor* take_bias(std::string_view name, const Weight& weight) {
    if (!has_bias_) {
      const auto is_bias = [&](const Tensor* tensor) {
        const std::string& found = tensor->name;
        if (!name_.is_moe) return found.ends_with("bias") && !found.ends_with("_norm.bias");
        return found.ends_with("_exps.bias") || (found.ends_with("bias") && found.starts_with(full("experts.")));
      };
      has_bias_ = family_.has_biases || (!name_.is_moe && config_.flag("mlp_bias").value_or(false)) ||
                  std::ranges::any_of(shards_.starting_with(name_.prefix), is_bias);
    }
    if (!*has_bias_) return nullptr;
    const Tensor& bias = shards_.at(full(name));
    Shape wanted = weight.shape();
    wanted.pop_back();
    check_shape(&bias, wanted);
    return take(name);
  }

  void set_widths(const Weight& gate, int64_t intermediate) {
    check_range(gate.cols, 1, kMaxDimension, where(*gate.elements) + ": K", Status::kBadFile);
    check_range(intermediate, 1, kMaxDimension, where(*gate.elements) + ": N", Status::kBadFile);
    layer_.shape.hidden = gate.cols;
    layer_.shape.intermediate = intermediate;
  }

  const ExpertNames& names_under(std::string_view module) {
    const auto is_used = [&](const ExpertNames& names) {
      return std::ranges::any_of(names, [&](std::string_view part) {
        return !shards_.starting_with(fmt::format("{}{}{}.", name_.prefix, module, part)).empty();
      });
    };
    const auto* used = std::ranges::find_if(kExpertNames, is_used);
    if (used != kExpertNames.end()) expert_names_ = used;
    return *expert_names_;
  }

  // With a width of 0, the gate's own counts. Gives the width.
  int64_t read_expert(const std::string& module, const ExpertNames& names, int64_t width) {
    ExpertTensors expert;
    for (size_t part = 0; part < expert.size(); ++part) {
      const std::string linear = module + std::string(names[part]);
      Weight weight = take_weight(linear + ".weight");
      if (width == 0) {
        width = weight.rows;
        check_range(width, 1, kMaxDimension, where(*weight.elements) + ": N", Status::kBadFile);
      }
      if (layer_.shape.hidden == 0) set_widths(weight, width);
      check_shape(weight, part < 2 ? Shape{width, layer_.shape.hidden} : Shape{layer_.shape.hidden, width});
      expert[part] = {.rows = {0, 1, weight.rows}, .bias = take_bias(linear + ".bias", weight)};
      expert[part].weight = std::move(weight);
    }
    layer_.experts.push_back(std::move(expert));
    return width;
  }

  Weight take_stack(std::string_view name) {
    Weight weight = take_weight(name);
    if (weight.stack.empty()) {
      fail_tensor(*weight.elements, "is {}, but must be a stack with a matrix for each expert",
                  weight.elements->describe());
    }
    // transformers keeps gpt-oss's stacks as [experts, in, out], and ModelOpt exports them so.
    if (family_.interleaves && name.ends_with("_proj")) {
      if (!weight.format) {
        weight.transpose();
      } else if (!weight.plain_is_transposed()) {
        fail(Status::kUnsupported,
             "{} has its blocks along the outputs, but a product needs them along the inputs; dequantize the model "
             "and quantize it again",
             where(*weight.elements));
      }
    }
    return weight;
  }

  void read_stacks(const StackNames& names) {
    const Weight gate_up = take_stack(names.weights[0]);
    const Weight down = take_stack(names.weights[1]);
    const int64_t count = gate_up.count();
    const int64_t width = gate_up.rows / 2;
    check_range(count, 1, kMaxExperts, where(*gate_up.elements) + ": the number of experts", Status::kBadFile);
    set_widths(gate_up, width);
    check_shape(gate_up, {count, 2 * width, gate_up.cols});
    check_shape(down, {count, gate_up.cols, width});
    const Tensor* gate_up_bias = take_bias(names.biases[0], gate_up);
    const Tensor* down_bias = take_bias(names.biases[1], down);

    const bool interleaves = family_.interleaves && !shards_.is_gguf();
    const int64_t step = interleaves ? 2 : 1;
    for (int64_t expert = 0; expert < count; ++expert) {
      layer_.experts.push_back({Projection{gate_up, expert, {0, step, width}, gate_up_bias},
                                Projection{gate_up, expert, {interleaves ? 1 : width, step, width}, gate_up_bias},
                                Projection{down, expert, {0, 1, down.rows}, down_bias}});
    }
  }

  // A stack for each of gate, up and down.
  void read_three_stacks(const ExpertNames& names) {
    for (size_t part = 0; part < names.size(); ++part) {
      const Weight weight = take_stack(std::string(names[part]) + ".weight");
      if (part == 0) {
        check_range(weight.count(), 1, kMaxExperts, where(*weight.elements) + ": the number of experts",
                    Status::kBadFile);
        set_widths(weight, weight.rows);
        layer_.experts.resize(weight.count());
      }
      const int64_t count = std::ssize(layer_.experts);
      const MoeShape& shape = layer_.shape;
      check_shape(weight, part < 2 ? Shape{count, shape.intermediate, shape.hidden}
                                   : Shape{count, shape.hidden, shape.intermediate});
      const Tensor* bias = take_bias(std::string(names[part]) + ".bias", weight);
      for (int64_t expert = 0; expert < count; ++expert)
        layer_.experts[expert][part] = {weight, expert, {0, 1, weight.rows}, bias};
    }
  }

  bool is_of_unknown_type() const {
    const std::optional<std::string> type = config_.text("model_type");
    return type && std::ranges::count(kGatedModels, *type) == 0 &&
           std::ranges::count(kFamilies, *type, &Family::model_type) == 0;
  }

  // A matrix that one layer lacks is damage. One that they all lack is another kind of MLP.
  void refuse_other_mlps() {
    const std::string path = shards_.path().string();
    if (has_weight(shards_, full("gate_up_proj.weight"))) {
      fail(Status::kUnsupported, "{}: '{}' has gate and up in one matrix, which is not supported", path, name_.prefix);
    }
    if (!is_of_unknown_type()) return;
    for (const std::string_view part : names_under("")) {
      if (!shards_.starting_with(full(part) + ".").empty()) continue;
      const std::string module = fmt::format("{}.{}.", own_name(parent_name(name_.prefix)), part);
      const auto is_such = [&](const Tensor* tensor) {
        return tensor->name.find(module) != std::string::npos && !word_in(tensor->name, kTowerWords);
      };
      if (std::ranges::none_of(shards_.tensors(), is_such)) {
        fail(Status::kUnsupported, "{}: no layer has a '{}', but only an MLP of gate, up and down is supported", path,
             part);
      }
    }
  }

  void refuse_other_experts() const {
    for (const Tensor* tensor : shards_.starting_with(full("experts."))) {
      if (tensor->name.find(".gate_up_proj.") != std::string::npos || holds_unknown_codes(shards_, *tensor)) {
        fail(Status::kUnsupported, "{} holds experts in a layout that is not supported", where(*tensor));
      }
    }
  }

  void read_routed_experts() {
    if (shards_.is_gguf() && shards_.find(full(gguf_names::kFusedStacks.weights[0])) != nullptr) {
      read_stacks(gguf_names::kFusedStacks);
    } else if (shards_.is_gguf()) {
      read_three_stacks(gguf_names::kStacks);
    } else if (const StackNames* stacks = find_stacks(shards_, name_)) {
      read_stacks(*stacks);
    } else {
      refuse_other_experts();
      for (int64_t expert = 0; expert < std::max<int64_t>(numbered_experts_, 1); ++expert) {
        const std::string module = fmt::format("experts.{}.", expert);
        read_expert(module, names_under(module), layer_.shape.intermediate);
      }
    }
    layer_.shape.experts = std::ssize(layer_.experts);
  }

  void read_shared_expert() {
    if (family_.shared_expert.empty()) return;
    constexpr std::string_view kKey = "n_shared_experts";
    const std::optional<int64_t> count = config_.integer(kKey);
    const std::string module(shards_.is_gguf() ? gguf_names::kShared[0] : family_.shared_expert);
    if (count.value_or(0) == 0 && shards_.starting_with(full(module)).empty()) return;
    MoeShape& shape = layer_.shape;
    shape.shared_intermediate =
        shards_.is_gguf() ? read_expert("", gguf_names::kShared, 0) : read_expert(module, names_under(module), 0);
    if (count && (shape.shared_intermediate % shape.intermediate != 0 ||
                  shape.shared_intermediate / shape.intermediate != *count)) {
      config_.refuse(kKey, fmt::format("'{}' is {} wide, and a routed expert {}", full(module),
                                       shape.shared_intermediate, shape.intermediate));
    }
  }

  void read_router() {
    const std::array modules = router_modules(shards_, family_);
    for (const std::string_view module : modules) {
      if (module.empty() || !has_weight(shards_, full(module) + ".weight")) continue;
      const Weight weight = take_weight(std::string(module) + ".weight");
      if (weight.format)
        fail(Status::kUnsupported, "{} is a quantized router, which is not supported", where(*weight.elements));
      layer_.router.weight = weight.elements;
      break;
    }
    for (const std::string_view module : modules) {
      if (family_.has_biases && !module.empty() && layer_.router.bias == nullptr)
        layer_.router.bias = take(std::string(module) + ".bias");
    }
    if (!family_.choice_bias.empty())
      layer_.router.choice_bias = shards_.find(choice_bias_name(shards_, family_, name_));
    taken_.insert(layer_.router.choice_bias);
    if (const Tensor* router = layer_.router.weight;
        router != nullptr && numbered_experts_ > 0 && router->shape.size() == 2 &&
        router->shape[0] > numbered_experts_ && router->shape[1] == layer_.shape.hidden) {
      fail_tensor(*router, "is {} and so routes to {} experts, but {}", router->describe(), router->shape[0],
                  missing_experts(name_.prefix, numbered_experts_, router->shape[0]));
    }
    check_shape(layer_.router.weight, {layer_.shape.experts, layer_.shape.hidden});
    check_shape(layer_.router.bias, {layer_.shape.experts});
    check_shape(layer_.router.choice_bias, {layer_.shape.experts});
  }

  void check_size(std::string_view key, int64_t found, std::string_view unit) const {
    if (config_.integer(key).value_or(found) != found) {
      config_.refuse(key, fmt::format("the tensors of '{}' have {} {}", name_.prefix, found, unit));
    }
  }

  void check_config() const {
    // A model of another type may have several stacks of layers, each with its own width.
    if (!is_of_unknown_type()) check_size("hidden_size", layer_.shape.hidden, "inputs");
    if (!name_.is_moe) {
      // Some dense models scale it, or list one for each layer.
      if (config_.text("model_type") == "llama") check_size("intermediate_size", layer_.shape.intermediate, "rows");
      return;
    }
    for (const std::string_view key : kExpertCountKeys) {
      check_size(key, layer_.shape.experts, "experts");
    }
    check_size(family_.width_key, layer_.shape.intermediate, "rows an expert");
  }

  void refuse_the_rest() const {
    for (const Tensor* tensor : shards_.starting_with(name_.prefix)) {
      if (!taken_.contains(tensor)) {
        fail(Status::kUnsupported, "{} is no part of a {} layer, and ignoring it could give the wrong result",
             where(*tensor), family_.model_type);
      }
    }
  }

  const Shards& shards_;
  const Config& config_;
  std::span<const Declaration> declarations_;
  const LayerName& name_;
  int64_t numbered_experts_;  // Counted first, so that a missing one is found in any family.
  const Family& family_;
  const ExpertNames* expert_names_ = kExpertNames.data();  // The last that were seen, to name a missing expert.
  std::optional<bool> has_bias_;
  std::unordered_set<const Tensor*> taken_;
  LayerTensors layer_;
};

}  // namespace

Strided Projection::bias_rows() const {
  return Strided::in_stack(bias->bytes.data(), index, weight.rows, 1, dtype_bytes(bias->float_dtype())).slice(rows);
}

LayerTensors find_layer_tensors(const Shards& shards, const Config& config, std::span<const Declaration> declarations,
                                const LayerName& name) {
  return LayerReader(shards, config, declarations, name).read();
}

RouterTensors router_tensors(const Shards& shards, const LayerName& name, const LayerTensors& layer) {
  const Family& family = *layer.family;
  const auto required = [&](const Tensor* found, const std::string& usual_name) {
    return found != nullptr ? found : &shards.at(usual_name);
  };
  const std::string module = name.prefix + std::string(router_modules(shards, family)[0]);
  return {required(layer.router.weight, module + ".weight"),
          family.has_biases ? required(layer.router.bias, module + ".bias") : nullptr,
          family.choice_bias.empty() ? nullptr
                                     : required(layer.router.choice_bias, choice_bias_name(shards, family, name))};
}

}  // namespace blockscale
