// Dequantizing on any CPU. Each step is its own plain loop over a strip, which the compiler vectorises.
#include <array>

#include "formats/scaling.h"
#include "kernels/cpu/strips.h"
#include "kernels/kernel.h"

namespace blockscale::cpu {
namespace {

// The elements that each byte of codes stands for.
template <Format kFormat>
constexpr auto kByteValues = [] {
  std::array<std::array<float, is_fp4(kFormat) ? 2 : 1>, 256> table{};
  for (int byte = 0; byte < 256; ++byte) {
    const auto codes = static_cast<uint8_t>(byte);
    for (int i = 0; i < std::ssize(table[byte]); ++i)
      table[byte][i] = decode(code_at(&codes, i, kFormat), element_of(kFormat));
  }
  return table;
}();

template <Format kFormat>
void dequantize_strip(DType dtype, const DequantizeCall& call, Strip strip) {
  constexpr int kBlock = block_size(kFormat);
  std::array<float, Strip::kMaxCols> values;
  const uint8_t* codes = call.input.row_codes(strip.row) + code_bytes(kFormat, strip.col);
  float* next = values.data();
  for (int64_t i = 0; i < code_bytes(kFormat, strip.cols); ++i)
    next = std::ranges::copy(kByteValues<kFormat>[codes[i]], next).out;

  const GlobalScale global = call.input.global_scale.read();
  for (int first = 0; first < strip.cols; first += kBlock) {
    const float scale = decode_scale(call.input.scale(strip.row, (strip.col + first) / kBlock), kFormat);
#pragma omp simd
    for (int i = first; i < first + kBlock; ++i) values[i] = dequantized(values[i], scale, global);
  }

  const int64_t first = strip.row * call.output_stride + strip.col;
  with_float_dtype(dtype, [&](auto type) {
    for (int i = 0; i < strip.cols; ++i) store_float(call.output, type, first + i, values[i]);
  });
}

LaunchCode launch(const Problem& problem, const Device& /*device*/, const DequantizeCall& call) {
  with_format(problem.format, [&](auto format) {
    for_each_strip(problem.m, problem.k, [&](Strip strip) { dequantize_strip<format()>(problem.dtype, call, strip); });
  });
  return 0;
}

}  // namespace

std::span<const Kernel> dequantize_kernels() {
  static constexpr std::array kKernels{
      Kernel{.name = "cpu_dequantize", .needs = kAnyFormatAndFloat, .dequantize = launch}};
  return kKernels;
}

}  // namespace blockscale::cpu
