#include "harness/checks.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/parallel.h"
#include "formats/ieee_scope.h"
#include "formats/scaling.h"

namespace blockscale {

reference::Values read_values(const void* data, DType dtype, int64_t first, int64_t count) {
  reference::Values values(count);
  with_float_dtype(dtype, [&](auto type) {
    for (int64_t i = 0; i < count; ++i) values[i] = load_float(data, type, first + i);
  });
  return values;
}

reference::Values read_rows(const ScaledMatrix& matrix, int64_t first, int64_t count) {
  ScaledMatrix slab = matrix;
  slab.rows = count;
  slab.codes = matrix.row_codes(first);
  slab.scales = matrix.scales_at(first, 0);
  return reference::dequantize(slab);
}

void for_each_slab(int64_t rows, int64_t cols, const std::function<void(int64_t first, int64_t count)>& visit) {
  constexpr int64_t kSlabValues = 1 << 18;
  const int64_t step = ceil_div(kSlabValues, cols);
  for (int64_t first = 0; first < rows; first += step) visit(first, std::min(step, rows - first));
}

SquaredError squared_error(std::span<const double> got, std::span<const double> want) {
  SquaredError sums;
  for (size_t i = 0; i < want.size(); ++i) sums += {(got[i] - want[i]) * (got[i] - want[i]), want[i] * want[i]};
  return sums;
}

SquaredError quantizing_error(const InputMatrix& got, Recipe recipe,
                              const std::function<float(int64_t row, int64_t col)>& value) {
  const Format format = got.format;
  const Element element = element_of(format);
  std::vector<SquaredError> by_line(got.lines());
  parallel_for(got.lines(), [&](int64_t line, int) {
    const IeeeScope ieee;
    SquaredError sums;
    for (int64_t block = 0; block < got.blocks(); ++block) {
      const int64_t first = block * block_size(format);
      const int64_t count = std::min<int64_t>(block_size(format), got.length() - first);
      std::array<float, block_size(Format::kMxfp4)> values{};
      float amax = 0;
      for (int64_t i = 0; i < count; ++i) {
        values[i] = got.columnwise ? value(first + i, line) : value(line, first + i);
        amax = std::max(amax, std::abs(values[i]));
      }
      const BlockScale scale = block_scale(format, recipe, amax, got.global_scale.read().value);
      const double wanted_scale = decode_scale(scale.byte, format);
      const double found_scale = decode_scale(got.scale(line, block), format);
      for (int64_t i = 0; i < count; ++i) {
        const double wanted = decode(encode(scale.apply(values[i]), element), element) * wanted_scale;
        const double found = decode(got.code(line, first + i), element) * found_scale;
        sums += {(found - wanted) * (found - wanted), wanted * wanted};
      }
    }
    by_line[line] = sums;
  });
  SquaredError total;
  for (const SquaredError& sums : by_line) total += sums;
  return total;
}

int64_t stored_bytes(Format format, int64_t rows, int64_t cols) {
  // Float scales are so few in a checkpoint that they do not count.
  return rows * (code_bytes(format, cols) + (has_float_scales(format) ? 0 : cols / block_size(format)));
}

}  // namespace blockscale
