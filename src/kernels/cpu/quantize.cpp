// Quantizing on any CPU.
#include <array>
#include <atomic>

#include "kernels/cpu/encode.h"
#include "kernels/kernel.h"

namespace blockscale::cpu {
namespace {

void write_global_scale(const Problem& problem, const QuantizeCall& call) {
  std::atomic<int32_t> amax = 0;
  for_each_strip(problem.m, problem.k, [&](Strip strip) {
    const StripValues values = load_strip(call.input, problem.dtype, call.input_stride, strip);
    int32_t mine = 0;
    for (int i = 0; i < strip.cols; ++i) mine = std::max(mine, finite_magnitude_bits(values[i]));
    for (int32_t seen = amax; seen < mine && !amax.compare_exchange_weak(seen, mine);) {
    }
  });
  const IeeeScope ieee;
  *call.output.global_scale.address = nvfp4_global_scale(float_from_bits(amax), call.recipe);
}

LaunchCode launch(const Problem& problem, const Device& /*device*/, const QuantizeCall& call) {
  if (call.compute_global_scale) write_global_scale(problem, call);
  const float global = call.output.global_scale.read().value;
  const int64_t blocks = problem.k / block_size(problem.format);
  with_format(problem.format, [&](auto format) {
    for_each_strip(problem.m, problem.k, [&](Strip strip) {
      encode_strip<format()>(load_strip(call.input, problem.dtype, call.input_stride, strip), strip, call.recipe,
                             global, call.output.row_codes(strip.row) + code_bytes(format, strip.col),
                             [&](int64_t block, uint32_t byte) { call.output.scale(strip.row, block) = byte; });
    });
  });
  for_each_padding_scale(call.output.scale_layout, problem.m, blocks,
                         [&](int64_t row, int64_t block) { call.output.scale(row, block) = 0; });
  return 0;
}

}  // namespace

std::span<const Kernel> quantize_kernels() {
  static constexpr std::array kKernels{Kernel{.name = "cpu_quantize", .needs = kAnyFormatAndFloat, .quantize = launch}};
  return kKernels;
}

}  // namespace blockscale::cpu
