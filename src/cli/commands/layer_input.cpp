#include "cli/commands/layer_input.h"

#include <algorithm>
#include <cstring>

#include "base/limits.h"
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

template <class Integer>
int64_t unaligned_at(const Tensor& tensor, int64_t index) {
  Integer value = 0;
  std::memcpy(&value, tensor.bytes.data() + index * sizeof(value), sizeof(value));
  return value;
}

Routing read_routing(const Tensor& ids, const Tensor& weights, int64_t tokens, int64_t experts) {
  Routing routing{.top_k = ids.shape[1], .weights = weights.floats()};
  routing.weights.resize(tokens * routing.top_k);
  const auto id_at = ids.plain_dtype() == DType::kI64 ? unaligned_at<int64_t> : unaligned_at<int32_t>;
  for (int64_t slot = 0; slot < tokens * routing.top_k; ++slot) {
    const int64_t id = id_at(ids, slot);
    if (id < -1 || id >= experts) {
      fail_tensor(ids, "holds {} at [{}, {}], but this layer's experts are 0 to {}, and -1 means none", id,
                  slot / routing.top_k, slot % routing.top_k, experts - 1);
    }
    routing.ids.push_back(static_cast<int32_t>(id));
  }
  return routing;
}

}  // namespace

LayerInput read_layer_input(const std::filesystem::path& path, const MoeShape& shape, std::optional<int64_t> tokens) {
  const SafetensorsFile file(path);
  const Tensor& states = file.at("hidden_states");
  LayerInput input{read_states(states, shape.hidden, tokens)};

  const Tensor* const ids = file.find("topk_ids");
  const Tensor* const weights = file.find("topk_weights");
  if (ids == nullptr && weights == nullptr) return input;
  if (weights == nullptr) fail_tensor(*ids, "needs 'topk_weights' beside it");
  if (ids == nullptr) fail_tensor(*weights, "needs 'topk_ids' beside it");
  check_routing_tensors(*ids, *weights, states.shape[0]);
  input.routing = read_routing(*ids, *weights, input.states.tokens, shape.experts);
  return input;
}

}  // namespace blockscale::cli
