#include "checkpoint/model/layer_tensors.h"

#include <algorithm>
#include <utility>

#include "checkpoint/model/module_names.h"
#include "checkpoint/model/module_rules.h"
#include "checkpoint/model/numbered_experts.h"

namespace blockscale {
namespace {

// The MLPs of these, and the dense ones of the MoE families, are known to be gated and as wide as the config says.
constexpr std::array<std::string_view, 4> kGatedModels{"llama", "mistral", "qwen2", "qwen3"};
constexpr std::array<std::string_view, 3> kSharedCountKeys{"n_shared_experts", "num_shared_experts",
                                                           "moe_num_shared_experts"};
// With one of these, linear layers before and after the experts take them to a narrower space and back.
constexpr std::array<std::string_view, 2> kLatentKeys{"moe_latent_size", "routed_expert_hidden_size"};

std::string gguf_choice_bias(const LayerName& layer) {
  return layer.prefix.substr(0, layer.prefix.size() - gguf_names::kLayer.size()) + std::string(gguf_names::kChoiceBias);
}

class LayerReader {
 public:
  LayerReader(const Shards& shards, const Config& config, std::span<const Declaration> declarations,
              const LayerName& name)
      : shards_(shards),
        config_(config),
        name_(name),
        reader_(shards, config, declarations, name),
        family_(reader_.family()) {}

  LayerTensors read() && {
    layer_.family = &family_;
    name_.is_moe ? read_moe() : read_dense();
    check_config();
    layer_.ignored = reader_.ignored();
    for (const std::string_view name :
         shards_.is_gguf() ? std::span(gguf_names::kPrecedingNorm).subspan(0) : std::span(&kPrecedingNorm, 1)) {
      if (const Tensor* norm = take(name)) layer_.ignored.push_back(norm);
    }
    refuse_the_rest();
    return std::move(layer_);
  }

 private:
  std::string full(std::string_view name) const { return name_.prefix + std::string(name); }
  const Tensor* take(std::string_view name) { return reader_.take(full(name)); }

  bool is_of_unknown_type() const {
    const std::optional<std::string> type = config_.text("model_type");
    return type && std::ranges::count(kGatedModels, *type) == 0 && family_of(config_) == nullptr;
  }

  // A matrix that one layer lacks is damage. One that they all lack is another kind of MLP.
  void refuse_other_mlps() {
    const std::string path = shards_.path().string();
    if (has_weight(shards_, full("gate_up_proj.weight"))) {
      fail(Status::kUnsupported, "{}: '{}' has gate and up in one matrix, which is not supported", path, name_.prefix);
    }
    if (!is_of_unknown_type() && !family_.has(Trait::kConverted)) return;
    for (const std::string_view part : reader_.names_under(name_.prefix)) {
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

  void read_dense() {
    if (!shards_.is_gguf()) refuse_other_mlps();
    layer_.experts.push_back(
        reader_.read_expert(name_.prefix, shards_.is_gguf() ? gguf_names::kDense : reader_.names_under(name_.prefix)));
    layer_.shape = {.experts = 1, .hidden = layer_.first().weight.cols, .intermediate = layer_.first().rows.count};
  }

  void read_moe() {
    if (family_.has(Trait::kOwnExperts)) {
      config_.refuse("model_type",
                     "that family has a norm after each expert, which only blockscale.from_pretrained runs",
                     Status::kUnsupported);
    }
    std::vector<ExpertSet> sets = reader_.read_sets();
    layer_.shape = {
        .experts = std::ssize(sets[0].experts), .hidden = sets[0].hidden(), .intermediate = sets[0].width()};
    layer_.experts = std::move(sets[0].experts);
    const auto is_set = [&](std::string_view key) { return !config_.find(key).is_null(); };
    if (!family_.router || std::ranges::any_of(kLatentKeys, is_set)) {
      layer_.why_experts_alone = "the code around them is the model's own";
      return;
    }
    sets.size() > 1 ? add_always_chosen(std::move(sets[1])) : read_shared_expert();
    read_router();
  }

  // A layer of ours holds only quantized weights.
  bool leaves_out(const ExpertTensors& shared) {
    if (shared[0].weight.format || !layer_.first().weight.format) return false;
    layer_.why_experts_alone = "the shared expert is not quantized";
    return true;
  }

  void add_always_chosen(ExpertSet shared) {
    if (shared.width() != layer_.shape.intermediate) {
      fail_tensor(*shared.experts[0][0].weight.elements, "is {} wide, but a routed expert is {}", shared.width(),
                  layer_.shape.intermediate);
    }
    if (leaves_out(shared.experts[0])) return;
    layer_.always_chosen = std::ssize(shared.experts);
    layer_.shape.experts += layer_.always_chosen;
    std::ranges::move(shared.experts, std::back_inserter(layer_.experts));
  }

  // The usual one, if none is there.
  std::string shared_prefix() const {
    if (shards_.is_gguf()) return full(gguf_names::kShared[0]);
    std::vector<std::string> prefixes;
    for (const std::string_view module : kSharedModules) prefixes.push_back(full(module));
    prefixes.push_back(fmt::format("{}.{}", parent_name(parent_name(name_.prefix)), kSharedSibling));
    const auto found = std::ranges::find_if(
        prefixes, [&](const std::string& prefix) { return !shards_.starting_with(prefix).empty(); });
    return found != prefixes.end() ? *found : prefixes.front();
  }

  void read_shared_expert() {
    if (family_.shared == SharedKind::kNone) return;
    const auto* key =
        std::ranges::find_if(kSharedCountKeys, [&](std::string_view one) { return !config_.find(one).is_null(); });
    const bool is_counted = family_.shared == SharedKind::kCounted;
    const int64_t count = is_counted && key != kSharedCountKeys.end() ? config_.integer(*key).value_or(-1) : -1;
    const std::string prefix = shared_prefix();
    if (is_counted && count <= 0 && shards_.starting_with(prefix).empty()) return;
    // A model that was quantized in memory keeps the matrix that transformers joined.
    if (family_.has(Trait::kConverted) && !has_weight(shards_, prefix + "up_proj.weight")) {
      layer_.why_experts_alone = "the shared expert has no gate and up matrices of its own";
      return;
    }
    ExpertTensors expert = shards_.is_gguf() ? reader_.read_expert(name_.prefix, gguf_names::kShared)
                                             : reader_.read_expert(prefix, reader_.names_under(prefix));
    const int64_t width = expert[0].rows.count;
    if (count >= 0 && (width % layer_.shape.intermediate != 0 || width / layer_.shape.intermediate != count)) {
      config_.refuse(*key,
                     fmt::format("'{}' is {} wide, and a routed expert {}", prefix, width, layer_.shape.intermediate));
    }
    if (leaves_out(expert)) return;
    layer_.shape.shared_intermediate = width;
    layer_.experts.push_back(std::move(expert));
    if (family_.shared != SharedKind::kGated) return;
    layer_.shared_gate = take_plain_weight(full("shared_expert_gate.weight"), "gate");
    check_shape(layer_.shared_gate, {1, layer_.shape.hidden});
  }

  const Tensor* take_plain_weight(const std::string& name, std::string_view what) {
    const Weight weight = reader_.take_weight(name);
    if (weight.format)
      fail(Status::kUnsupported, "{} is a quantized {}, which is not supported", where(*weight.elements), what);
    return weight.elements;
  }

  void read_router() {
    if (!layer_.why_experts_alone.empty()) return;
    RouterTensors& router = layer_.router;
    for (const std::string_view name :
         shards_.is_gguf() ? std::span(&gguf_names::kRouter, 1) : std::span(kRouterModules).subspan(0)) {
      const std::string module = full(name);
      if (router.weight == nullptr && has_weight(shards_, module + ".weight"))
        router.weight = take_plain_weight(module + ".weight", "router");
      if (router.bias == nullptr && family_.has(Trait::kBiases)) router.bias = reader_.take(module + ".bias");
    }
    if (family_.has(Trait::kChoiceBias) && shards_.is_gguf())
      router.choice_bias = reader_.take(gguf_choice_bias(name_));
    for (const std::string_view name : kChoiceBiases) {
      if (router.choice_bias == nullptr && family_.has(Trait::kChoiceBias)) router.choice_bias = take(name);
    }
    if (family_.router->score == ScoreFunction::kSqrtSoftplus) router.token_experts = take("gate.tid2eid");
    if (layer_.always_chosen > 0) router.scaling = take("gate.global_scale");
    check_router();
  }

  void check_router() const {
    const auto& [weight, bias, choice_bias, token_experts, scaling] = layer_.router;
    const MoeShape& shape = layer_.shape;
    if (const int64_t found = reader_.numbered_experts(); weight != nullptr && found > 0 && weight->shape.size() == 2 &&
                                                          weight->shape[0] > shape.experts &&
                                                          weight->shape[1] == shape.hidden) {
      fail_tensor(*weight, "is {} and so routes to {} experts, but {}", weight->describe(), weight->shape[0],
                  missing_experts(name_.prefix, found, weight->shape[0] - layer_.always_chosen));
    }
    check_shape(weight, {shape.experts, shape.hidden});
    check_shape(bias, {shape.experts});
    const int64_t choices = shape.experts - layer_.always_chosen;
    // ERNIE's is a matrix of one row.
    if (choice_bias != nullptr)
      check_shape(choice_bias, choice_bias->shape.size() == 2 ? Shape{1, choices} : Shape{choices});
    if (scaling != nullptr && !scaling->shape.empty()) check_shape(scaling, {1});
  }

  // Some configs list a size for each layer.
  void check_size(std::string_view key, int64_t found, std::string_view unit) const {
    if (config_.find(key).array() == nullptr && config_.integer(key).value_or(found) != found) {
      config_.refuse(key, fmt::format("the tensors of '{}' have {} {}", name_.prefix, found, unit));
    }
  }

  void check_config() const {
    // A model of another type may have several stacks of layers, each with its own width.
    if (!is_of_unknown_type() && layer_.why_experts_alone.empty())
      check_size("hidden_size", layer_.shape.hidden, "inputs");
    if (!name_.is_moe) {
      // Some dense models scale it, or list one for each layer.
      if (config_.text("model_type") == "llama") check_size("intermediate_size", layer_.shape.intermediate, "rows");
      return;
    }
    for (const std::string_view key : kExpertCountKeys)
      check_size(key, layer_.shape.experts - layer_.always_chosen, "experts");
    check_size(family_.width_key, layer_.shape.intermediate, "rows an expert");
  }

  void refuse_the_rest() const {
    const bool is_whole = layer_.why_experts_alone.empty();
    for (const Tensor* tensor : shards_.starting_with(is_whole ? name_.prefix : full("experts."))) {
      if (!reader_.has_taken(tensor) && (is_whole || !tensor->name.ends_with("correction_bias"))) {
        fail(Status::kUnsupported, "{} is no part of a {} layer, and ignoring it could give the wrong result",
             where(*tensor),
             name_.is_moe ? config_.text("model_type").value_or(std::string(family_.name()))
                          : std::string(kDenseFamily.name()));
      }
    }
  }

  const Shards& shards_;
  const Config& config_;
  const LayerName& name_;
  ExpertReader reader_;
  const Family& family_;
  LayerTensors layer_;
};

}  // namespace

LayerTensors find_layer_tensors(const Shards& shards, const Config& config, std::span<const Declaration> declarations,
                                const LayerName& name) {
  return LayerReader(shards, config, declarations, name).read();
}

RouterTensors router_tensors(const Shards& shards, const Config& config, const LayerName& name,
                             const LayerTensors& layer) {
  const Family& family = *layer.family;
  RouterTensors router = layer.router;
  const auto require = [&](const Tensor* found, const std::string& usual_name) {
    if (found == nullptr) shards.at(usual_name);
  };
  const std::string_view usual = family.stacks == &kGraniteStacks ? "router.layer"
                                 : family.has(Trait::kBiases)     ? "router"
                                                                  : "gate";
  const std::string module = name.prefix + std::string(shards.is_gguf() ? gguf_names::kRouter : usual);
  require(router.weight, module + ".weight");
  if (family.has(Trait::kBiases)) require(router.bias, module + ".bias");
  if (layer.always_chosen > 0) require(router.scaling, module + ".global_scale");
  if (config.flag("use_expert_bias") == false) {
    router.choice_bias = nullptr;
  } else if (family.has(Trait::kChoiceBias) && router.token_experts == nullptr) {
    require(router.choice_bias,
            shards.is_gguf() ? gguf_choice_bias(name) : name.prefix + std::string(kChoiceBiases[0]));
  }
  return router;
}

}  // namespace blockscale
