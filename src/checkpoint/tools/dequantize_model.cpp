#include "checkpoint/tools/dequantize_model.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "checkpoint/files/gguf_records.h"
#include "checkpoint/model/loaders.h"
#include "checkpoint/model/quantization_config.h"
#include "checkpoint/tools/restacking.h"

namespace blockscale {
namespace {

void write_values(const Weight& weight, DType dtype, const Append& append) {
  if (weight.rows == 0 || weight.cols == 0) return;
  const bool transpose = weight.plain_is_transposed();
  // A transpose takes one expert's matrix whole.
  const int64_t step = transpose ? weight.rows : rows_per_chunk(weight.cols * dtype_bytes(dtype));
  std::vector<uint8_t> values;
  std::vector<uint8_t> transposed;
  for (int64_t index = 0; index < weight.count(); ++index) {
    for (int64_t row = 0; row < weight.rows; row += step) {
      weight.decode(index, {row, 1, std::min(step, weight.rows - row)}, dtype, values);
      if (transpose) {
        transposed.resize(values.size());
        Strided::in_stack(values.data(), 0, weight.rows, weight.cols, dtype_bytes(dtype))
            .transposed()
            .copy_to(transposed.data());
        values.swap(transposed);
      }
      append(0, values.data(), std::ssize(values));
    }
  }
}

// safetensors has no name for any of ggml's quantized types.
Piece decoded_from_ggml(const Tensor& tensor, DType dtype) {
  if (tensor.dtype != kQ8Type) {
    fail(Status::kUnsupported, "{} is {}, but the quantized GGUF types that can be decoded are MXFP4, NVFP4 and Q8_0",
         where(tensor), tensor.dtype);
  }
  return piece_of({tensor.name, std::string(dtype_name(dtype)), tensor.shape}, [&tensor, dtype](const Append& append) {
    constexpr size_t kStep = kQ8RecordBytes * rows_per_chunk(kQ8RecordBytes * dtype_bytes(DType::kF32));
    std::vector<uint8_t> values;
    for_each_chunk_of(tensor, kStep, [&](std::span<const uint8_t> records) {
      decode_q8(records, dtype, values);
      append(0, values.data(), std::ssize(values));
    });
  });
}

Json config_for(const Config& source, DType dtype) {
  if (!source.exists()) return {};
  Json config = without_quantization(source.document());
  // Or loading would round the weights to the old type.
  for (const std::string_view key : {"dtype", "torch_dtype"}) {
    if (!config[key].is_null()) config.set(key, dtype == DType::kF32 ? "float32" : "bfloat16");
  }
  return config;
}

// A stack is decoded as it lies, unless it was turned round to be quantized and nothing but its shape says so.
std::vector<ExpertSet> sets_to_restack(const Checkpoint& checkpoint, const LayerName& layer, const Family& family) {
  std::vector<ExpertSet> sets;
  try {
    sets = checkpoint.expert_sets(layer);
  } catch (const Error& error) {
    const bool are_stacks = find_stacks(checkpoint.shards(), layer, family) != nullptr;
    if (error.status() != Status::kUnsupported || !are_stacks) throw;
  }
  std::erase_if(sets, [](const ExpertSet& set) {
    const Weight& first = set.experts[0][0].weight;
    return set.stored != nullptr &&
           (set.stored != set.wanted || !first.format || !set.wanted->transposed || first.plain_is_transposed());
  });
  return sets;
}

// Step's own stacks have a dense layer's names, so transformers finds them only under "moe". ModelOpt writes "mlp".
bool has_name_in_memory(const ExpertSet& set, const LayerName& layer) {
  return set.wanted != nullptr && set.wanted->down == "down_proj.weight" && !layer.prefix.ends_with("moe.");
}

void restack_experts(const Checkpoint& checkpoint, DType dtype, NewModel& model,
                     std::unordered_set<const Tensor*>& replaced) {
  const Config& config = checkpoint.config();
  const bool were_stacked = config.find("quantization_config")[kWereStackedKey] == Json(true);
  if (were_stacked && family_of(config) == nullptr) {
    config.refuse("model_type",
                  "transformers reads that family's experts only as stacks, in a layout that dequantize does not know",
                  Status::kUnsupported);
  }
  if ((stack_layout(config) == nullptr && !were_stacked) || checkpoint.shards().is_gguf()) return;
  const ModuleRules rules(config, {});
  for (const LayerName& layer : checkpoint.layers()) {
    if (!layer.is_moe || !rules.is_in_language_model(layer.prefix)) continue;
    for (ExpertSet& set : sets_to_restack(checkpoint, layer, *family_of(config))) {
      if (were_stacked || has_name_in_memory(set, layer))
        set.wanted = &stacks_in_memory(*family_of(config), set.module != layer.prefix + "experts");
      std::ranges::move(restack(set, layer.prefix, dtype), std::back_inserter(model.pieces));
      for (const Projection& projection : set.experts | std::views::join) {
        for (const Tensor* tensor : projection.weight.tensors()) replaced.insert(tensor);
        replaced.insert(projection.weight.activation_scales.begin(), projection.weight.activation_scales.end());
        replaced.insert(projection.bias);
      }
    }
  }
}

}  // namespace

DequantizedModel dequantize_model(const Checkpoint& checkpoint, DType dtype) {
  const bool is_gguf = checkpoint.shards().is_gguf();
  DequantizedModel result{.model = {.config = is_gguf ? Json() : config_for(checkpoint.config(), dtype)}};
  std::unordered_set<const Tensor*> replaced;
  restack_experts(checkpoint, dtype, result.model, replaced);
  for (const std::string& name : checkpoint.quantized_weight_names()) {
    Weight weight = checkpoint.weight(name);
    ++result.weights;
    if (replaced.contains(weight.elements)) continue;
    for (const Tensor* tensor : weight.tensors()) replaced.insert(tensor);
    replaced.insert(weight.activation_scales.begin(), weight.activation_scales.end());
    Shape shape = weight.shape();
    if (weight.plain_is_transposed()) std::swap(shape[shape.size() - 2], shape.back());
    result.model.pieces.push_back(
        piece_of({name, std::string(dtype_name(dtype)), shape},
                 [weight = std::move(weight), dtype](const Append& append) { write_values(weight, dtype, append); }));
  }
  if (result.weights == 0)
    fail(Status::kBadFile, "{}: holds no block-scaled weight", checkpoint.shards().path().string());

  for (const Tensor* tensor : checkpoint.shards().tensors()) {
    if (replaced.contains(tensor)) continue;
    const bool is_quantized = is_gguf && dtype_bits(tensor->dtype) == 0;
    result.model.pieces.push_back(is_quantized ? decoded_from_ggml(*tensor, dtype) : copy_of(*tensor));
    ++(is_quantized ? result.weights : result.copied);
  }
  return result;
}

}  // namespace blockscale
