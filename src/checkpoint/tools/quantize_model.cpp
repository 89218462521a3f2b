#include "checkpoint/tools/quantize_model.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <unordered_set>
#include <utility>

namespace blockscale {
namespace {

// A module is left alone if its path holds one of the first, or its own name is one of the second.
constexpr std::array<std::string_view, 6> kKeptWords{"embed", "norm", "router", "lm_head", "relative_attention_bias",
                                                     ".gate."};
constexpr std::array<std::string_view, 11> kKeptModules{
    "gate",  "shared_expert_gate", "wte",        "wpe",         "shared", "head", "output",
    "score", "classifier",         "token_embd", "ffn_gate_inp"};

// Engines multiply by these as one matrix with one global scale, so both producers give them the same one.
constexpr auto kScaleLeaders = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"up_proj", "gate_proj"},
    {"w3", "w1"},
    {"k_proj", "q_proj"},
    {"v_proj", "q_proj"},
    {"kv_a_proj_with_mqa", "q_a_proj"},
});

constexpr std::string_view kWeight = "weight";

// "a.b" for "a.b.weight", and "" for "weight".
std::optional<std::string_view> module_of(std::string_view name) {
  if (name == kWeight) return std::string_view();
  if (!name.ends_with(".weight")) return std::nullopt;
  return name.substr(0, name.size() - kWeight.size() - 1);
}

std::string_view last_part(std::string_view module) { return module.substr(module.rfind('.') + 1); }

bool is_kept(std::string_view module) {
  return is_outside_language_model(module) || std::ranges::count(kKeptModules, last_part(module)) > 0 ||
         std::ranges::any_of(kKeptWords,
                             [&](std::string_view word) { return module.find(word) != std::string_view::npos; });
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
  Planner(const Checkpoint& checkpoint, const Quantization& how)
      : checkpoint_(checkpoint), how_(how), is_model_(checkpoint.config().exists()) {}

  QuantizedModel plan() && {
    for (const LayerName& layer : checkpoint_.layers()) {
      if (find_stacks(checkpoint_.shards(), layer) != nullptr) split_stacks(layer);
    }
    for (const Tensor* tensor : checkpoint_.shards().tensors()) {
      if (!replaced_.contains(tensor)) add_tensor(*tensor);
    }
    if (result_.weights == 0) refuse_for_want_of_weights();
    write_configs();
    return std::move(result_);
  }

 private:
  // The tensors of a file with no config are taken to be unrelated.
  std::shared_ptr<ScaleGroup> group_for(std::string_view module) {
    if (!is_model_) return std::make_shared<ScaleGroup>();
    std::string leader(module);
    const std::string_view own = last_part(module);
    for (const auto& [follower, first] : kScaleLeaders) {
      if (own == follower) leader.replace(module.size() - own.size(), own.size(), first);
    }
    std::shared_ptr<ScaleGroup>& group = groups_[leader];
    if (!group) group = std::make_shared<ScaleGroup>();
    return group;
  }

  void add_weight(const std::string& name, std::string_view module, const PlainMatrix& matrix) {
    result_.model.pieces.push_back(quantized_piece(name, matrix, how_, group_for(module)));
    ++result_.weights;
  }

  void split_stacks(const LayerName& layer) {
    const LayerTensors tensors = checkpoint_.layer_tensors(layer);
    if (tensors.shape.hidden % block_size(how_.format) != 0 ||
        tensors.shape.intermediate % block_size(how_.format) != 0) {
      result_.skipped.push_back(tensors.experts[0][0].weight.name);
      result_.skipped.push_back(tensors.experts[0][2].weight.name);
      ignored_.insert(layer.prefix + "experts");
      return;
    }
    for (int64_t expert = 0; expert < tensors.shape.experts; ++expert) {
      for (size_t part = 0; part < kExpertNames[0].size(); ++part) {
        const Projection& projection = tensors.experts[expert][part];
        const Weight& stack = projection.weight;
        const std::string module = fmt::format("{}experts.{}.{}", layer.prefix, expert, kExpertNames[0][part]);
        add_weight(module + ".weight", module, {stack.elements, stack.element_rows(expert).slice(projection.rows)});
        if (projection.bias != nullptr) result_.model.pieces.push_back(bias_piece(module + ".bias", projection));
        replaced_.insert({stack.elements, projection.bias});
      }
    }
  }

  void add_tensor(const Tensor& tensor) {
    const std::optional<std::string_view> module = module_of(tensor.name);
    if (module && tensor.shape.size() == 2) {
      if (!is_kept(*module) && tensor.holds_floats() && !tensor.bytes.empty()) {
        if (tensor.shape[1] % block_size(how_.format) == 0) {
          add_weight(tensor.name, *module, {&tensor, checkpoint_.weight(tensor.name).element_rows(0)});
          return;
        }
        result_.skipped.push_back(tensor.name);
      }
      ignored_.emplace(*module);
    }
    result_.model.pieces.push_back(copy_of(tensor));
    ++result_.copied;
  }

  [[noreturn]] void refuse_for_want_of_weights() const {
    if (!result_.skipped.empty()) {
      const Tensor& tensor = checkpoint_.shards().at(result_.skipped.front());
      fail_tensor(tensor, "is {}, but {} needs K to be a multiple of {}", tensor.describe(), name_of(how_.format),
                  block_size(how_.format));
    }
    fail(Status::kBadFile,
         "{}: holds nothing to quantize: no BF16, F16 or F32 matrix named '*.weight', but for routers, embeddings and "
         "heads",
         checkpoint_.shards().path().string());
  }

  void write_configs() {
    // A head that is tied to the embedding has no tensor, but is a linear layer once loaded.
    ignored_.emplace("lm_head");
    const std::vector<std::string> ignored(ignored_.begin(), ignored_.end());
    Json& config = result_.model.config;
    config = is_model_ ? without_quantization(checkpoint_.config().document()) : Json::Object{};
    config.set("quantization_config", quantization_config(how_.dialect, how_.format, ignored));
    if (how_.dialect == Dialect::kModelOpt) result_.model.modelopt_config = modelopt_config(how_.format, ignored);
  }

  const Checkpoint& checkpoint_;
  Quantization how_;
  bool is_model_;
  std::map<std::string, std::shared_ptr<ScaleGroup>> groups_;
  std::unordered_set<const Tensor*> replaced_;
  std::set<std::string> ignored_;
  QuantizedModel result_;
};

}  // namespace

QuantizedModel quantize_model(const Checkpoint& checkpoint, const Quantization& how) {
  if (checkpoint.shards().is_gguf()) {
    fail(Status::kUnsupported, "{}: is a GGUF file, but quantize reads only safetensors",
         checkpoint.shards().path().string());
  }
  if (const std::vector<std::string> names = checkpoint.quantized_weight_names(); !names.empty()) {
    fail(Status::kUnsupported, "{}: '{}' is already quantized; to round it a second time, dequantize the model first",
         checkpoint.shards().path().string(), names.front());
  }
  return Planner(checkpoint, how).plan();
}

}  // namespace blockscale
