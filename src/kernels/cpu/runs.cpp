#include "kernels/cpu/runs.h"

#include <type_traits>

namespace blockscale::cpu {
namespace {

// Makes the type a constant inside `body`, so that its loops can be vectorised.
template <class Body>
void with_constant(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kBf16: return body(std::integral_constant<DType, DType::kBf16>{});
    case DType::kF16: return body(std::integral_constant<DType, DType::kF16>{});
    default: return body(std::integral_constant<DType, DType::kF32>{});
  }
}

}  // namespace

void stage(const Source& input, std::span<const Run> runs, const Staged& staged) {
  for_each_part(std::ssize(runs), staged.chunks(), staged.chunks(), [&](int64_t index, int64_t chunk) {
    const Run& run = runs[index];
    const int64_t cols = staged.chunk_cols(chunk);
    with_constant(input.dtype, [&](auto dtype) {
      for (int64_t row = 0; row < run.rows; ++row) {
        const int64_t source =
            input.source_rows == nullptr ? run.first_row + row : input.source_rows[run.first_row + row];
        const int64_t first = source * input.stride + chunk * kChunk;
        float* const to = staged.at(run, chunk, row);
        for (int64_t col = 0; col < cols; ++col) to[col] = load_float(input.data, dtype, first + col);
      }
    });
  });
}

void store_floats(const float* values, int64_t count, void* output, DType dtype, int64_t first) {
  with_constant(dtype, [&](auto constant) {
    for (int64_t index = 0; index < count; ++index) store_float(output, constant, first + index, values[index]);
  });
}

}  // namespace blockscale::cpu
