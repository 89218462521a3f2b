#include "checkpoint/dequantize_model.h"

#include <unordered_set>
#include <utility>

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

Json config_for(const Config& source, DType dtype) {
  if (!source.exists()) return {};
  Json config = without_quantization(source.document());
  // Or loading would round the weights to the old type.
  for (const std::string_view key : {"dtype", "torch_dtype"}) {
    if (!config[key].is_null()) config.set(key, dtype == DType::kF32 ? "float32" : "bfloat16");
  }
  return config;
}

}  // namespace

DequantizedModel dequantize_model(const Checkpoint& checkpoint, DType dtype) {
  DequantizedModel result{.model = {.config = config_for(checkpoint.config(), dtype)}};
  std::unordered_set<const Tensor*> replaced;
  for (const std::string& name : checkpoint.quantized_weight_names()) {
    Weight weight = checkpoint.weight(name);
    for (const Tensor* tensor : weight.tensors()) replaced.insert(tensor);
    replaced.insert(weight.activation_scales.begin(), weight.activation_scales.end());
    Shape shape = weight.shape();
    if (weight.plain_is_transposed()) std::swap(shape[shape.size() - 2], shape.back());
    result.model.pieces.push_back(
        {{{name, std::string(dtype_name(dtype)), shape}},
         [weight = std::move(weight), dtype](const Append& append) { write_values(weight, dtype, append); }});
    ++result.weights;
  }
  if (result.weights == 0)
    fail(Status::kBadFile, "{}: holds no block-scaled weight", checkpoint.shards().path().string());

  for (const Tensor* tensor : checkpoint.shards().tensors()) {
    if (replaced.contains(tensor)) continue;
    result.model.pieces.push_back(copy_of(*tensor));
    ++result.copied;
  }
  return result;
}

}  // namespace blockscale
