// Quantizing on any CPU. Each step is its own plain loop over a strip, which the compiler vectorises.
#include <array>
#include <atomic>

#include "formats/scaling.h"
#include "kernels/cpu/strips.h"
#include "kernels/kernel.h"

namespace blockscale::cpu {
namespace {

using StripValues = std::array<float, Strip::kMaxCols>;

StripValues load_strip(DType dtype, const QuantizeCall& call, const Strip& strip) {
  StripValues values;
  const int64_t first = strip.row * call.input_stride + strip.col;
  with_float_dtype(dtype, [&](auto type) {
    for (int i = 0; i < strip.cols; ++i) values[i] = load_float(call.input, type, first + i);
  });
  return values;
}

void write_global_scale(const Problem& problem, const QuantizeCall& call) {
  std::atomic<int32_t> amax = 0;
  for_each_strip(problem.m, problem.k, [&](Strip strip) {
    const StripValues values = load_strip(problem.dtype, call, strip);
    int32_t mine = 0;
    for (int i = 0; i < strip.cols; ++i) mine = std::max(mine, finite_magnitude_bits(values[i]));
    for (int32_t seen = amax; seen < mine && !amax.compare_exchange_weak(seen, mine);) {
    }
  });
  const IeeeScope ieee;
  *call.global_scale = nvfp4_global_scale(float_from_bits(amax), call.recipe);
}

template <Format kFormat>
void quantize_strip(const Problem& problem, const QuantizeCall& call, float global, Strip strip) {
  constexpr int kBlock = block_size(kFormat);
  StripValues values = load_strip(problem.dtype, call, strip);
  for (int first = 0; first < strip.cols; first += kBlock) {
    float* block = &values[first];
    int32_t amax = 0;
#pragma omp simd reduction(max : amax)
    for (int i = 0; i < kBlock; ++i) amax = std::max(amax, magnitude_bits(block[i]));
    const BlockScale scale = block_scale(kFormat, call.recipe, float_from_bits(amax), global);
    call.scale_at(strip.row, (strip.col + first) / kBlock, problem.k / kBlock) = scale.byte;
    for (int i = 0; i < kBlock; ++i) block[i] = scale.apply(block[i]);
  }
  uint8_t* codes = call.codes + strip.row * call.codes_stride_bytes + code_bytes(kFormat, strip.col);
  const auto code = [&](int64_t i) { return encode(values[i], element_of(kFormat)); };
  for (int64_t i = 0; i < code_bytes(kFormat, strip.cols); ++i) {
    codes[i] = is_fp4(kFormat) ? code(2 * i) | code(2 * i + 1) << 4 : code(i);
  }
}

void zero_scale_padding(const Problem& problem, const QuantizeCall& call) {
  const int64_t blocks = problem.k / block_size(problem.format);
  for (int64_t row = 0; row < padded_rows(call.scale_layout, problem.m); ++row) {
    for (int64_t block = row < problem.m ? blocks : 0; block < padded_blocks(call.scale_layout, blocks); ++block) {
      call.scale_at(row, block, blocks) = 0;
    }
  }
}

LaunchCode launch(const Problem& problem, const Device& /*device*/, const QuantizeCall& call) {
  if (call.compute_global_scale) write_global_scale(problem, call);
  const float global = call.global_scale != nullptr ? *call.global_scale : 1;
  with_format(problem.format, [&](auto format) {
    for_each_strip(problem.m, problem.k, [&](Strip strip) { quantize_strip<format()>(problem, call, global, strip); });
  });
  zero_scale_padding(problem, call);
  return 0;
}

}  // namespace

std::span<const Kernel> quantize_kernels() {
  static constexpr std::array kKernels{Kernel{.name = "cpu_quantize", .needs = kAnyFormatAndFloat, .quantize = launch}};
  return kKernels;
}

}  // namespace blockscale::cpu
