#include "checkpoint/tools/quantize_model.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <map>
#include <unordered_set>
#include <utility>

#include "checkpoint/model/module_names.h"
#include "checkpoint/model/quantization_config.h"

namespace blockscale {
namespace {

// The name of a tensor that holds several experts' matrices has one of these.
constexpr auto kStackWords = std::to_array<std::string_view>(
    {"expert", "moe", "input_linear", "output_linear", "mlp.", "feed_forward.", "ffn."});

// DBRX lays its experts end to end in matrices that are no module's weight.
bool holds_stacked_experts(const Tensor& tensor) {
  if (!tensor.holds_floats() || tensor.name.ends_with("bias") || expert_part(tensor.name)) return false;
  if (tensor.shape.size() == 2) return !module_of(tensor.name) && tensor.name.find(".experts.") != std::string::npos;
  // A convolution's weight has three sides too, but its last is the short one of its window.
  constexpr int64_t kLongestWindow = 15;
  return tensor.shape.size() > 2 && tensor.shape.back() > kLongestWindow && word_in(tensor.name, kStackWords) &&
         tensor.name.find("conv") == std::string::npos;
}

Piece bias_piece(const std::string& name, const Projection& projection) {
  const Strided rows = projection.bias_rows();
  return piece_of({name, projection.bias->dtype, {rows.rows}}, [rows](const Append& append) {
    std::vector<uint8_t> values(rows.rows * rows.row_bytes());
    rows.copy_to(values.data());
    append(0, values.data(), std::ssize(values));
  });
}

class Planner {
 public:
  Planner(const Checkpoint& checkpoint, const QuantizeRequest& request)
      : checkpoint_(checkpoint), config_(checkpoint.config()), request_(request), rules_(config_, {}) {}

  QuantizedModel plan() && {
    // Only its family says which rows of a stack are which.
    const bool knows_stacks = !config_.text("model_type") || family_of(config_) != nullptr;
    for (const LayerName& layer : checkpoint_.layers()) {
      if (knows_stacks && layer.is_moe) list_stacks(layer);
    }
    for (const Tensor* tensor : checkpoint_.shards().tensors()) {
      if (!in_stacks_.contains(tensor)) list_tensor(*tensor);
    }
    choose();
    for (const auto& [set, module] : stacked_sets_) add_stacks(set, module);
    for (const Tensor* tensor : checkpoint_.shards().tensors()) {
      if (!replaced_.contains(tensor)) add_tensor(*tensor);
    }
    if (result_.weights == 0) refuse_for_want_of_weights();
    write_configs();
    return std::move(result_);
  }

 private:
  // The module that a matrix belongs to: its own, or the one that holds all the layer's experts.
  static std::optional<std::string_view> owner_of(const Tensor& tensor) {
    const std::optional<std::string_view> module = module_of(tensor.name);
    if (!module || tensor.shape.size() != 2) return std::nullopt;
    const std::optional<NumberedPart> expert = expert_part(*module);
    return expert ? expert->before : module;
  }

  size_t index_of(std::string_view name, ModuleKind kind) {
    const auto [entry, is_new] = indices_.emplace(name, modules_.size());
    if (is_new) modules_.push_back({.name = std::string(name), .kind = kind});
    return entry->second;
  }

  static bool matches(const std::string& pattern, const std::string& module) {
    return fnmatch(pattern.c_str(), module.c_str(), 0) == 0 ||
           fnmatch((pattern + ".*").c_str(), module.c_str(), 0) == 0;
  }

  bool is_ignored(std::string_view module) const {
    return std::ranges::any_of(request_.ignore,
                               [&](const std::string& pattern) { return matches(pattern, std::string(module)); });
  }

  void list_stacks(const LayerName& layer) {
    const Shards& shards = checkpoint_.shards();
    if (find_stacks(shards, layer, find_family(config_, shards, layer)) == nullptr) return;
    for (ExpertSet& set : checkpoint_.expert_sets(layer)) {
      if (set.stored == nullptr) continue;
      for (const Projection& projection : set.experts[0]) in_stacks_.insert(projection.weight.elements);
      modules_.push_back({.name = set.module,
                          .kind = ModuleKind::kExperts,
                          .inputs = {set.hidden(), set.width()},
                          .stacked_as_in_memory = set.stored->down == kUsualStacks.down});
      stacked_sets_.emplace_back(std::move(set), modules_.size() - 1);
    }
  }

  void list_tensor(const Tensor& tensor) {
    if (holds_stacked_experts(tensor)) {
      if (rules_.is_in_language_model(tensor.name) && !is_ignored(parent_name(tensor.name))) {
        fail(Status::kUnsupported,
             "{} is {} and holds several experts, in a layout that quantize cannot take apart; in Python, try "
             "blockscale.quantize_model",
             where(tensor), tensor.describe());
      }
      modules_[index_of(parent_name(tensor.name), ModuleKind::kExperts)].stacked = true;
      return;
    }
    const std::optional<std::string_view> owner = owner_of(tensor);
    if (!owner) return;
    const bool is_expert = expert_part(tensor.name).has_value();
    Module& module = modules_[index_of(*owner, is_expert ? ModuleKind::kExperts : ModuleKind::kLinear)];
    module.ignored |= !tensor.holds_floats() || tensor.bytes.empty();
    if (std::ranges::count(module.inputs, tensor.shape[1]) == 0) module.inputs.push_back(tensor.shape[1]);
  }

  void apply_request() {
    for (const std::string& pattern : request_.ignore) {
      if (std::ranges::any_of(modules_, [&](const Module& module) { return matches(pattern, module.name); })) continue;
      fail(Status::kInvalidArgument, "--ignore has '{}', which matches no linear layer and no layer's experts{}",
           pattern, modules_.empty() ? "" : fmt::format("; they have names such as '{}'", modules_.back().name));
    }
    for (Module& module : modules_) {
      module.ignored |= is_ignored(module.name) || (request_.experts_only && module.kind != ModuleKind::kExperts);
    }
  }

  void choose() {
    apply_request();
    // gpt-oss's dialect replaces the stacks that transformers saves, and no other layout.
    const bool has_gpt_oss_stacks = !stacked_sets_.empty() && std::ranges::all_of(stacked_sets_, [](const auto& pair) {
      return pair.first.stored == &kGptOssStacks;
    });
    QuantizationPlan plan = plan_quantization(config_, modules_, request_.format, request_.dialect);
    if (plan.dialect == Dialect::kGptOss && !has_gpt_oss_stacks) {
      if (request_.dialect) {
        fail(Status::kUnsupported, "{}: the gpt-oss dialect needs experts that are stacked as '{}'",
             checkpoint_.shards().path().string(), kGptOssStacks.gate_up);
      }
      for (Module& module : modules_) module.format.reset();
      plan = plan_quantization(config_, modules_, request_.format, Dialect::kModelOpt);
    }
    kept_ = std::move(plan.kept);
    result_.dialect = plan.dialect;
    how_ = {request_.format, plan.dialect, request_.search};
    for (size_t i = 0; i < modules_.size(); ++i) {
      if (kept_[i] == Kept::kByBlock && modules_[i].kind == ModuleKind::kExperts) {
        result_.skipped_experts.push_back(modules_[i].name);
      }
    }
  }

  // The tensors of a file with no config are taken to be unrelated.
  std::shared_ptr<ScaleGroup> group_for(std::string_view module, int64_t inputs) {
    if (!config_.exists()) return std::make_shared<ScaleGroup>();
    std::shared_ptr<ScaleGroup>& group = groups_[rules_.scale_group(module, inputs)];
    if (!group) group = std::make_shared<ScaleGroup>();
    return group;
  }

  void add_weight(const std::string& name, const PlainMatrix& matrix) {
    result_.model.pieces.push_back(
        quantized_piece(name, matrix, how_, group_for(parent_name(name), matrix.values.cols)));
    ++result_.weights;
  }

  void add_stacks(const ExpertSet& set, size_t module) {
    if (!kept_[module] && how_.dialect != Dialect::kGptOss) {
      split_stacks(set);
      return;
    }
    for (const Projection& projection : set.experts[0]) {
      const Weight& stack = projection.weight;
      if (projection.rows.first != 0) continue;  // Up shares the gate's stack.
      if (kept_[module] == Kept::kByBlock) result_.skipped.push_back(stack.name);
      if (kept_[module]) continue;
      result_.model.pieces.push_back(quantized_stack(stack, how_));
      ++result_.weights;
      replaced_.insert(stack.elements);
    }
  }

  void split_stacks(const ExpertSet& set) {
    for (size_t expert = 0; expert < set.experts.size(); ++expert) {
      const std::span names = std::span(kExpertNames[0]).last(set.experts[expert].size());
      for (size_t part = 0; part < names.size(); ++part) {
        const Projection& projection = set.experts[expert][part];
        const Weight& stack = projection.weight;
        const std::string module = fmt::format("{}.{}.{}", set.module, expert, names[part]);
        add_weight(module + ".weight", {stack.elements, stack.element_rows(projection.index).slice(projection.rows)});
        if (projection.bias != nullptr) result_.model.pieces.push_back(bias_piece(module + ".bias", projection));
        replaced_.insert({stack.elements, projection.bias});
      }
    }
  }

  void add_tensor(const Tensor& tensor) {
    if (const std::optional<std::string_view> owner = owner_of(tensor)) {
      const std::optional<Kept> kept = kept_[indices_.at(*owner)];
      if (!kept) {
        add_weight(tensor.name, {&tensor, checkpoint_.weight(tensor.name).element_rows(0)});
        return;
      }
      if (kept == Kept::kByBlock) result_.skipped.push_back(tensor.name);
    }
    result_.model.pieces.push_back(copy_of(tensor));
    ++result_.copied;
  }

  [[noreturn]] void refuse_for_want_of_weights() const {
    const std::string path = checkpoint_.shards().path().string();
    if (!result_.skipped.empty()) {
      const Tensor& tensor = checkpoint_.shards().at(result_.skipped.front());
      fail_tensor(tensor, "is {}, but {} needs {} to be a multiple of {}", tensor.describe(), name_of(how_.format),
                  result_.skipped_experts.empty() ? "K" : "the K of every expert's matrix", block_size(how_.format));
    }
    if (request_.experts_only || !request_.ignore.empty()) {
      fail(Status::kInvalidArgument, "{}: {} leaves nothing to quantize", path,
           request_.experts_only ? "--experts-only" : "--ignore");
    }
    for (const Module& module : modules_) {
      if (!rules_.is_conv1d(module.name)) continue;
      fail(Status::kUnsupported,
           "{}: '{}' is a Conv1D layer, whose weight is [K, N]; loaders read only linear layers as quantized", path,
           module.name);
    }
    if (is_multimodal(config_)) {
      fail(Status::kUnsupported,
           "{}: only a multimodal model's language model is quantized, but no layers have a name like "
           "'language_model.layers' or 'model.layers'",
           path);
    }
    fail(Status::kBadFile,
         "{}: holds nothing to quantize: no BF16, F16 or F32 matrix named '*.weight', but for routers, embeddings and "
         "heads",
         path);
  }

  void write_configs() {
    QuantizationConfig declared = quantization_config(config_, modules_, how_.dialect, request_.dialect.has_value());
    Json& config = result_.model.config;
    config = config_.exists() ? without_quantization(config_.document()) : Json::Object{};
    config.set("quantization_config", std::move(declared.section));
    result_.model.modelopt_config = std::move(declared.modelopt);
    result_.warning = std::move(declared.warning);
    result_.note = std::move(declared.note);
  }

  const Checkpoint& checkpoint_;
  const Config& config_;
  QuantizeRequest request_;
  ModuleRules rules_;

  std::vector<Module> modules_;
  std::map<std::string_view, size_t> indices_;  // The keys view the tensors' names.
  std::vector<std::pair<ExpertSet, size_t>> stacked_sets_;
  std::unordered_set<const Tensor*> in_stacks_;

  std::vector<std::optional<Kept>> kept_;
  Quantization how_;
  std::map<std::string, std::shared_ptr<ScaleGroup>> groups_;
  std::unordered_set<const Tensor*> replaced_;
  QuantizedModel result_;
};

}  // namespace

QuantizedModel quantize_model(const Checkpoint& checkpoint, const QuantizeRequest& request) {
  if (checkpoint.shards().is_gguf()) {
    fail(Status::kUnsupported, "{}: is a GGUF file, but quantize reads only safetensors",
         checkpoint.shards().path().string());
  }
  if (const std::vector<std::string> names = checkpoint.quantized_weight_names(); !names.empty()) {
    fail(Status::kUnsupported, "{}: '{}' is already quantized; to round it a second time, dequantize the model first",
         checkpoint.shards().path().string(), names.front());
  }
  return Planner(checkpoint, request).plan();
}

}  // namespace blockscale
