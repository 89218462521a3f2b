#include "checkpoint/tools/restacking.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "checkpoint/model/module_names.h"
#include "checkpoint/model/numbered_experts.h"

namespace blockscale {
namespace {

// The weights of one stack: for each expert its gate and its up, or else its down alone.
struct Stack {
  int64_t parts = 1;
  std::vector<Weight> weights;
  std::vector<const Tensor*> biases;  // One for each weight, or none.

  int64_t experts() const { return std::ssize(weights) / parts; }
  int64_t rows() const { return weights.front().rows; }  // Of one part.
};

// Puts the rows of one part where they belong among those of the expert's whole matrix.
void place_rows(const Stack& stack, const StackLayout& layout, int64_t part, std::span<const uint8_t> rows,
                std::vector<uint8_t>& matrix) {
  matrix.resize(rows.size() * stack.parts);
  const int64_t row_bytes = std::ssize(rows) / stack.rows();
  for (int64_t row = 0; row < stack.rows(); ++row) {
    const int64_t place = layout.interleaves ? row * stack.parts + part : part * stack.rows() + row;
    std::memcpy(&matrix[place * row_bytes], &rows[row * row_bytes], row_bytes);
  }
}

Piece weight_piece(const std::string& name, const Stack& stack, const StackLayout& layout, DType dtype) {
  const int64_t rows = stack.parts * stack.rows();
  const int64_t cols = stack.weights.front().cols;
  const Shape shape = layout.transposed ? Shape{stack.experts(), cols, rows} : Shape{stack.experts(), rows, cols};
  return piece_of({name, std::string(dtype_name(dtype)), shape}, [=](const Append& append) {
    std::vector<uint8_t> values;
    std::vector<uint8_t> matrix;
    for (int64_t expert = 0; expert < stack.experts(); ++expert) {
      for (int64_t part = 0; part < stack.parts; ++part) {
        stack.weights[expert * stack.parts + part].decode(0, {0, 1, stack.rows()}, dtype, values);
        place_rows(stack, layout, part, values, matrix);
      }
      if (layout.transposed) {
        values.resize(matrix.size());
        Strided::in_stack(matrix.data(), 0, rows, cols, dtype_bytes(dtype)).transposed().copy_to(values.data());
        matrix.swap(values);
      }
      append(0, matrix.data(), std::ssize(matrix));
    }
  });
}

Piece bias_piece(const std::string& name, const Stack& stack, const StackLayout& layout) {
  const Shape shape{stack.experts(), stack.parts * stack.rows()};
  return piece_of({name, stack.biases.front()->dtype, shape}, [=](const Append& append) {
    std::vector<uint8_t> values;
    for (int64_t expert = 0; expert < stack.experts(); ++expert) {
      for (int64_t part = 0; part < stack.parts; ++part) {
        place_rows(stack, layout, part, stack.biases[expert * stack.parts + part]->bytes, values);
      }
      append(0, values.data(), std::ssize(values));
    }
  });
}

void add_module(const Checkpoint& checkpoint, const std::string& module, bool has_bias, Stack& stack) {
  const Weight& weight = stack.weights.emplace_back(checkpoint.weight(module + ".weight"));
  const Weight& first = stack.weights.front();
  if (!weight.stack.empty() || weight.rows == 0 || weight.cols == 0) {
    fail_tensor(*weight.elements, "is {}, but must be one expert's matrix", weight.elements->describe());
  }
  if (weight.shape() != first.shape()) {
    fail_tensor(*weight.elements, "holds a weight of {}, but '{}' holds one of {}", to_string(weight.shape()),
                first.elements->name, to_string(first.shape()));
  }
  if (!has_bias) return;
  const Tensor& bias = *stack.biases.emplace_back(&checkpoint.shards().at(module + ".bias"));
  if (bias.shape != Shape{weight.rows} || bias.float_dtype() != stack.biases.front()->float_dtype()) {
    fail_tensor(bias, "is {}, but must be {} [{}]", bias.describe(), stack.biases.front()->dtype, weight.rows);
  }
}

}  // namespace

std::vector<Piece> restack(const Checkpoint& checkpoint, std::string_view experts, const StackLayout& layout,
                           DType dtype, std::unordered_set<const Tensor*>& replaced) {
  const std::string prefix(experts.substr(0, experts.size() - own_name(experts).size()));
  const NumberedExperts found = find_numbered_experts(checkpoint.shards(), checkpoint.config(), prefix);
  const auto* names = std::ranges::find_if(kExpertNames, [&](const ExpertNames& candidates) {
    return std::ranges::is_permutation(candidates, found.modules);
  });
  if (names == kExpertNames.end()) {
    fail(Status::kUnsupported,
         "{}: transformers reads this model's experts only as stacks, but those of '{}' are not a gate, an up and a "
         "down matrix each, and so cannot be stacked",
         checkpoint.shards().path().string(), experts);
  }
  const auto tensors = checkpoint.shards().starting_with(std::string(experts) + ".");
  const bool has_bias =
      std::ranges::any_of(tensors, [](const Tensor* tensor) { return tensor->name.ends_with(".bias"); });
  std::array stacks{Stack{2}, Stack{1}};
  for (int64_t expert = 0; expert < found.count; ++expert) {
    for (size_t part = 0; part < names->size(); ++part) {
      add_module(checkpoint, fmt::format("{}.{}.{}", experts, expert, (*names)[part]), has_bias, stacks[part / 2]);
    }
  }

  std::vector<Piece> pieces;
  for (size_t i = 0; i < stacks.size(); ++i) {
    const Stack& stack = stacks[i];
    pieces.push_back(weight_piece(prefix + std::string(layout.names->weights[i]), stack, layout, dtype));
    if (has_bias) pieces.push_back(bias_piece(prefix + std::string(layout.names->biases[i]), stack, layout));
    replaced.insert(stack.biases.begin(), stack.biases.end());
    for (const Weight& weight : stack.weights) {
      for (const Tensor* tensor : weight.tensors()) replaced.insert(tensor);
      replaced.insert(weight.activation_scales.begin(), weight.activation_scales.end());
    }
  }
  return pieces;
}

}  // namespace blockscale
