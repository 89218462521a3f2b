#include "cli/commands/layer_input.h"

#include <algorithm>

#include "base/limits.h"
#include "base/random.h"
#include "checkpoint/files/safetensors.h"

namespace blockscale::cli {
namespace {

HiddenStates read_states(const Tensor& tensor, int64_t hidden, std::optional<int64_t> tokens) {
  const std::optional<DType> dtype = tensor.plain_dtype();
  if (!dtype || !is_float(*dtype)) fail_tensor(tensor, "is {}, but must be BF16, F16 or F32", tensor.dtype);
  if (tensor.shape.size() != 2 || tensor.shape[1] != hidden) {
    fail_tensor(tensor, "has shape {}, but this layer needs [tokens, {}]", to_string(tensor.shape), hidden);
  }
  const int64_t rows = tokens.value_or(tensor.shape[0]);
  if (rows > tensor.shape[0]) fail_tensor(tensor, "holds {} tokens, but --tokens asks for {}", tensor.shape[0], rows);
  if (rows > kMaxTokens) fail_tensor(tensor, "holds {} tokens, past the limit of {}", rows, kMaxTokens);
  HiddenStates states(*dtype, rows, hidden);
  copy_bytes(cpu_device(), states.values.data(), tensor.bytes.data(), states.values.bytes());
  return states;
}

void check_routing_tensors(const Tensor& ids, const Tensor& weights, int64_t tokens_in_file) {
  if (ids.plain_dtype() != DType::kI32 && ids.plain_dtype() != DType::kI64) {
    fail_tensor(ids, "is {}, but must be I32 or I64", ids.dtype);
  }
  if (ids.shape.size() != 2 || ids.shape[0] != tokens_in_file) {
    fail_tensor(ids, "has shape {}, but 'hidden_states' needs [{}, k]", to_string(ids.shape), tokens_in_file);
  }
  if (ids.shape[1] < 1 || ids.shape[1] > kMaxTopK) {
    fail_tensor(ids, "has {} experts per token, but top-k must be from 1 to the limit of {}", ids.shape[1], kMaxTopK);
  }
  if (weights.plain_dtype() != DType::kF32) fail_tensor(weights, "is {}, but must be F32", weights.dtype);
  if (weights.shape != ids.shape) {
    fail_tensor(weights, "has shape {}, but 'topk_ids' has {}", to_string(weights.shape), to_string(ids.shape));
  }
}

Routing read_routing(const Tensor& ids, const Tensor& weights, int64_t tokens, int64_t experts) {
  Routing routing{.top_k = ids.shape[1], .weights = weights.floats()};
  routing.weights.resize(tokens * routing.top_k);
  for (int64_t slot = 0; slot < tokens * routing.top_k; ++slot) {
    const int64_t id = ids.integer(slot);
    if (id < -1 || id >= experts) {
      fail_tensor(ids, "holds {} at [{}, {}], but this layer's experts are 0 to {}, and -1 means none", id,
                  slot / routing.top_k, slot % routing.top_k, experts - 1);
    }
    routing.ids.push_back(static_cast<int32_t>(id));
  }
  return routing;
}

// 0 unless the router looks experts up by the token.
int64_t vocabulary_of(const Layer& layer) {
  return layer.router ? std::ssize(layer.router->token_experts) / layer.desc.shape.top_k : 0;
}

std::vector<int64_t> read_token_ids(const SafetensorsFile& file, const Layer& layer, int64_t tokens) {
  const int64_t vocabulary = vocabulary_of(layer);
  if (vocabulary == 0) return {};
  const Tensor* const tensor = file.find("input_ids");
  if (tensor == nullptr) {
    fail(Status::kBadFile, "{}: has no 'input_ids', by which layer {} chooses its experts", file.path().string(),
         layer.number);
  }
  if (const int64_t rows = file.at("hidden_states").shape[0];
      is_float(tensor->plain_dtype().value_or(DType::kF32)) || tensor->shape != Shape{rows}) {
    fail_tensor(*tensor, "is {}, but must be I32 or I64 [{}]", tensor->describe(), rows);
  }
  std::vector<int64_t> ids(tokens);
  for (int64_t token = 0; token < tokens; ++token) {
    ids[token] = tensor->integer(token);
    if (ids[token] < 0 || ids[token] >= vocabulary)
      fail_tensor(*tensor, "holds {} at {}, but the vocabulary has {} tokens", ids[token], token, vocabulary);
  }
  return ids;
}

Routing routing_from(const SafetensorsFile& file, const Layer& layer, const HiddenStates& states) {
  const Tensor* const ids = file.find("topk_ids");
  const Tensor* const weights = file.find("topk_weights");
  if (ids == nullptr && weights == nullptr) {
    if (layer.why_experts_alone.empty()) return apply_router(layer, states, read_token_ids(file, layer, states.tokens));
    fail(Status::kUnsupported,
         "{}: has no 'topk_ids' and 'topk_weights', but only the routed experts of layer {} can be run, since {}",
         file.path().string(), layer.number, layer.why_experts_alone);
  }
  if (weights == nullptr) fail_tensor(*ids, "needs 'topk_weights' beside it");
  if (ids == nullptr) fail_tensor(*weights, "needs 'topk_ids' beside it");
  check_routing_tensors(*ids, *weights, file.at("hidden_states").shape[0]);
  return read_routing(*ids, *weights, states.tokens, layer.desc.shape.experts);
}

}  // namespace

LayerInput read_layer_input(const std::filesystem::path& path, const Layer& layer, std::optional<int64_t> tokens) {
  const SafetensorsFile file(path);
  LayerInput input{read_states(file.at("hidden_states"), layer.desc.shape.hidden, tokens)};
  input.routing = routing_from(file, layer, input.states);
  input.routing.shared_weights = shared_weights_of(layer, input.states);
  return input;
}

LayerInput seeded_layer_input(const Layer& layer, int64_t tokens) {
  LayerInput input{seeded_states(DType::kBf16, tokens, layer.desc.shape.hidden)};
  std::vector<int64_t> token_ids(vocabulary_of(layer) > 0 ? tokens : 0);
  Random random(tokens);
  for (int64_t& id : token_ids) id = random.below(vocabulary_of(layer));
  input.routing = layer.why_experts_alone.empty() ? apply_router(layer, input.states, token_ids)
                                                  : seeded_routing(layer.desc.shape, tokens, Skew::kUniform, 0);
  input.routing.shared_weights = shared_weights_of(layer, input.states);
  return input;
}

}  // namespace blockscale::cli
