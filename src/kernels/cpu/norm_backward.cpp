// The norm's backward pass on any CPU. The rows are cut into parts by their count alone, and each part keeps its own
// share of the sums over rows, so the bits do not depend on the threads.
#include <array>

#include "kernels/cpu/encode.h"
#include "kernels/kernel.h"
#include "kernels/norm_call.h"

namespace blockscale::cpu {
namespace {

int64_t part_count(const Problem& problem) { return std::min<int64_t>(ceil_div(problem.m, 16), 128); }

// A part's share of grad_gamma, and then of grad_beta.
float* partial_sums(const Problem& problem, const NormBackwardCall& call, int64_t part) {
  return reinterpret_cast<float*>(call.workspace) + part * 2 * problem.k;
}

struct Terms {
  StripValues unit;  // The normalised input.
  StripValues grad;
  StripValues weighted;  // grad times gamma.
};

Terms load_terms(const Problem& problem, const NormBackwardCall& call, const Strip& strip) {
  Terms terms{load_strip(call.input, problem.dtype, call.input_stride, strip),
              load_strip(call.grad_output, problem.dtype, call.grad_output_stride, strip),
              load_strip(call.gamma, problem.dtype, 0, strip)};
  const float mean = call.mean != nullptr ? call.mean[strip.row] : 0;
  const float rsigma = call.rsigma[strip.row];
  const float offset = call.norm.gamma_offset();
  for (int i = 0; i < strip.cols; ++i) {
    terms.unit[i] = (terms.unit[i] - mean) * rsigma;
    terms.weighted[i] = terms.grad[i] * (terms.weighted[i] + offset);
  }
  return terms;
}

void run_row(const Problem& problem, const NormBackwardCall& call, int64_t row, float* partial) {
  constexpr int kLanes = 16;
  double unit_sum = 0;
  double plain_sum = 0;
  for_each_strip_of_row(row, problem.k, [&](Strip strip) {
    const Terms terms = load_terms(problem, call, strip);
    std::array<float, kLanes> along_unit{};
    std::array<float, kLanes> along_ones{};
    for (int first = 0; first < strip.cols; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        along_unit[lane] += terms.weighted[first + lane] * terms.unit[first + lane];
        along_ones[lane] += terms.weighted[first + lane];
      }
    }
    for (const float sum : along_unit) unit_sum += sum;
    for (const float sum : along_ones) plain_sum += sum;
    for (int i = 0; i < strip.cols; ++i) partial[strip.col + i] += terms.grad[i] * terms.unit[i];
    for (int i = 0; i < strip.cols; ++i) partial[problem.k + strip.col + i] += terms.grad[i];
  });
  const auto unit_mean = static_cast<float>(unit_sum / static_cast<double>(problem.k));
  const auto plain_mean = static_cast<float>(call.mean != nullptr ? plain_sum / static_cast<double>(problem.k) : 0);
  const float rsigma = call.rsigma[row];
  for_each_strip_of_row(row, problem.k, [&](Strip strip) {
    Terms terms = load_terms(problem, call, strip);
    for (int i = 0; i < strip.cols; ++i) {
      terms.grad[i] = rsigma * (terms.weighted[i] - plain_mean - unit_mean * terms.unit[i]);
    }
    store_strip(call.grad_input, problem.dtype, call.grad_input_stride, strip, terms.grad);
  });
}

LaunchCode launch(const Problem& problem, const Device& /*device*/, const NormBackwardCall& call) {
  const int64_t parts = part_count(problem);
  parallel_for(parts, [&](int64_t part, int) {
    const IeeeScope ieee;
    float* const partial = partial_sums(problem, call, part);
    std::fill_n(partial, 2 * problem.k, 0.0F);
    for (int64_t row = part * problem.m / parts; row < (part + 1) * problem.m / parts; ++row) {
      run_row(problem, call, row, partial);
    }
  });
  const IeeeScope ieee;
  const auto add_up = [&](float* total, int64_t first) {
    std::fill_n(total, problem.k, 0.0F);
    for (int64_t part = 0; part < parts; ++part) {
      const float* partial = partial_sums(problem, call, part) + first;
      for (int64_t col = 0; col < problem.k; ++col) total[col] += partial[col];
    }
  };
  add_up(call.grad_gamma, 0);
  if (call.grad_beta != nullptr) add_up(call.grad_beta, problem.k);
  return 0;
}

int64_t workspace_bytes(const Problem& problem, const Device& /*device*/) {
  return part_count(problem) * 2 * problem.k * int64_t{sizeof(float)};
}

}  // namespace

std::span<const Kernel> norm_backward_kernels() {
  static constexpr std::array kKernels{Kernel{
      .name = "cpu_norm_backward", .needs = kAnyFloat, .workspace_bytes = workspace_bytes, .norm_backward = launch}};
  return kKernels;
}

}  // namespace blockscale::cpu
