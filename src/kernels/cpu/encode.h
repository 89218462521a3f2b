// From a strip of floats to codes and scales. Each step is its own plain loop, which the compiler vectorises.
#pragma once

#include <array>

#include "formats/dtype.h"
#include "formats/scaling.h"
#include "kernels/cpu/strips.h"

namespace blockscale::cpu {

using StripValues = std::array<float, Strip::kMaxCols>;

inline StripValues load_strip(const void* data, DType dtype, int64_t stride, const Strip& strip) {
  StripValues values;
  const int64_t first = strip.row * stride + strip.col;
  with_float_dtype(dtype, [&](auto type) {
    for (int i = 0; i < strip.cols; ++i) values[i] = load_float(data, type, first + i);
  });
  return values;
}

inline void store_strip(void* data, DType dtype, int64_t stride, const Strip& strip, const StripValues& values) {
  const int64_t first = strip.row * stride + strip.col;
  with_float_dtype(dtype, [&](auto type) {
    for (int i = 0; i < strip.cols; ++i) store_float(data, type, first + i, values[i]);
  });
}

// Writes the strip's codes from `codes` on, and calls set_scale(block of the row, byte).
template <Format kFormat, class SetScale>
void encode_strip(StripValues values, const Strip& strip, Recipe recipe, float global, uint8_t* codes,
                  SetScale set_scale) {
  constexpr int kBlock = block_size(kFormat);
  for (int first = 0; first < strip.cols; first += kBlock) {
    float* block = &values[first];
    int32_t amax = 0;
#pragma omp simd reduction(max : amax)
    for (int i = 0; i < kBlock; ++i) amax = std::max(amax, magnitude_bits(block[i]));
    const BlockScale scale = block_scale(kFormat, recipe, float_from_bits(amax), global);
    set_scale((strip.col + first) / kBlock, scale.byte);
    for (int i = 0; i < kBlock; ++i) block[i] = scale.apply(block[i]);
  }
  const auto code = [&](int64_t i) { return encode(values[i], element_of(kFormat)); };
  const int64_t bytes = code_bytes(kFormat, strip.cols);
  for (int64_t i = 0; i < bytes; ++i) codes[i] = is_fp4(kFormat) ? code(2 * i) | code(2 * i + 1) << 4 : code(i);
}

// Calls zero(line, block) for every scale that only pads the layout.
template <class Zero>
void for_each_padding_scale(ScaleLayout layout, int64_t lines, int64_t blocks, Zero zero) {
  for (int64_t line = 0; line < padded_rows(layout, lines); ++line) {
    for (int64_t block = line < lines ? blocks : 0; block < padded_blocks(layout, blocks); ++block) zero(line, block);
  }
}

}  // namespace blockscale::cpu
