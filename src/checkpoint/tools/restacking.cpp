#include "checkpoint/tools/restacking.h"

#include <cstring>
#include <memory>

namespace blockscale {
namespace {

// What one stack holds of each expert: `parts` of its matrices from `first` on.
struct Stack {
  std::shared_ptr<const std::vector<ExpertTensors>> experts;
  const StackLayout* layout = nullptr;
  int64_t first = 0;
  int64_t parts = 1;

  const Projection& sample() const { return experts->front()[first]; }
  int64_t rows() const { return parts * sample().rows.count; }
};

// Puts the rows of one part where they belong among those of the expert's whole matrix.
void place_rows(const Stack& stack, int64_t part, std::span<const uint8_t> rows, std::vector<uint8_t>& matrix) {
  matrix.resize(rows.size() * stack.parts);
  const int64_t count = stack.sample().rows.count;
  const int64_t row_bytes = std::ssize(rows) / count;
  for (int64_t row = 0; row < count; ++row) {
    const int64_t place = stack.layout->interleaves ? row * stack.parts + part : part * count + row;
    std::memcpy(&matrix[place * row_bytes], &rows[row * row_bytes], row_bytes);
  }
}

Piece weight_piece(const std::string& name, const Stack& stack, DType dtype) {
  const int64_t count = std::ssize(*stack.experts);
  const int64_t rows = stack.rows();
  const int64_t cols = stack.sample().weight.cols;
  const Shape shape = stack.layout->transposed ? Shape{count, cols, rows} : Shape{count, rows, cols};
  return piece_of({name, std::string(dtype_name(dtype)), shape}, [=](const Append& append) {
    std::vector<uint8_t> values;
    std::vector<uint8_t> matrix;
    for (const ExpertTensors& expert : *stack.experts) {
      for (int64_t part = 0; part < stack.parts; ++part) {
        const Projection& projection = expert[stack.first + part];
        projection.weight.decode(projection.index, projection.rows, dtype, values);
        place_rows(stack, part, values, matrix);
      }
      if (stack.layout->transposed) {
        values.resize(matrix.size());
        Strided::in_stack(matrix.data(), 0, rows, cols, dtype_bytes(dtype)).transposed().copy_to(values.data());
        matrix.swap(values);
      }
      append(0, matrix.data(), std::ssize(matrix));
    }
  });
}

Piece bias_piece(const std::string& name, const Stack& stack) {
  const std::string& dtype = stack.sample().bias->dtype;
  for (const ExpertTensors& expert : *stack.experts) {
    for (const Projection& projection : std::span(expert).subspan(stack.first, stack.parts)) {
      if (projection.bias->dtype != dtype)
        fail_tensor(*projection.bias, "is {}, but must be {}, as the others are", projection.bias->dtype, dtype);
    }
  }
  return piece_of({name, dtype, {std::ssize(*stack.experts), stack.rows()}}, [=](const Append& append) {
    std::vector<uint8_t> values;
    std::vector<uint8_t> joined;
    for (const ExpertTensors& expert : *stack.experts) {
      for (int64_t part = 0; part < stack.parts; ++part) {
        const Strided rows = expert[stack.first + part].bias_rows();
        values.resize(rows.rows * rows.row_bytes());
        rows.copy_to(values.data());
        place_rows(stack, part, values, joined);
      }
      append(0, joined.data(), std::ssize(joined));
    }
  });
}

}  // namespace

std::vector<Piece> restack(const ExpertSet& set, const std::string& prefix, DType dtype) {
  Stack stack{std::make_shared<const std::vector<ExpertTensors>>(set.experts), set.wanted};
  std::vector<Piece> pieces;
  for (const std::string_view own : set.wanted->names()) {
    if (own.empty()) continue;
    const std::string name = prefix + std::string(own);
    stack.parts = own == set.wanted->gate_up ? 2 : 1;
    pieces.push_back(weight_piece(name, stack, dtype));
    if (stack.sample().bias != nullptr) pieces.push_back(bias_piece(bias_name(name), stack));
    stack.first += stack.parts;
  }
  return pieces;
}

}  // namespace blockscale
