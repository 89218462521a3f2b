// The norm fused with quantizing, on any CPU. A task is one block of rows: it finds their statistics, and then goes
// through them a strip at a time, while they are still in cache.
#include <array>
#include <cmath>

#include "kernels/cpu/encode.h"
#include "kernels/kernel.h"
#include "kernels/norm_call.h"

namespace blockscale::cpu {
namespace {

constexpr int kTaskRows = block_size(Format::kMxfp8E4m3);

void add_residual(const Problem& problem, const NormCall& call, int64_t row) {
  for_each_strip_of_row(row, problem.k, [&](Strip strip) {
    StripValues values = load_strip(call.input, problem.dtype, call.input_stride, strip);
    const StripValues residual = load_strip(call.residual, problem.dtype, call.residual_stride, strip);
    for (int i = 0; i < strip.cols; ++i) values[i] += residual[i];
    store_strip(call.sum, problem.dtype, call.sum_stride, strip, values);
  });
}

// The mean of term(x) over a row.
template <class Term>
float row_mean(const Problem& problem, const NormCall& call, int64_t row, Term term) {
  constexpr int kLanes = 16;  // Spelt out, so that the order of the sum is the same on every CPU.
  double total = 0;
  for_each_strip_of_row(row, problem.k, [&](Strip strip) {
    const StripValues values = load_strip(call.x(), problem.dtype, call.x_stride(), strip);
    std::array<float, kLanes> sums{};
    for (int first = 0; first < strip.cols; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += term(values[first + lane]);
    }
    for (const float sum : sums) total += sum;
  });
  return static_cast<float>(total / static_cast<double>(problem.k));
}

struct Statistics {
  float mean = 0;
  float rsigma = 1;
};

// Adds any residual first.
Statistics measure_row(const Problem& problem, const NormCall& call, int64_t row) {
  if (call.residual != nullptr) add_residual(problem, call, row);
  const float mean = call.norm.kind == NormKind::kLayer ? row_mean(problem, call, row, [](float x) { return x; }) : 0;
  const float variance = row_mean(problem, call, row, [&](float x) { return (x - mean) * (x - mean); });
  const float rsigma = 1 / std::sqrt(variance + call.norm.epsilon);
  if (call.mean != nullptr) call.mean[row] = mean;
  if (call.rsigma != nullptr) call.rsigma[row] = rsigma;
  return {mean, rsigma};
}

// Makes y of each row's strip.
void normalize_strips(const Problem& problem, const NormCall& call, const Strip& strip, std::span<StripValues> rows,
                      const Statistics* statistics) {
  const Strip weights{0, strip.col, strip.cols};
  StripValues gamma = load_strip(call.gamma, problem.dtype, 0, weights);
  for (int i = 0; i < strip.cols; ++i) gamma[i] += call.norm.gamma_offset();
  StripValues beta;
  beta.fill(kNoBeta);
  if (call.beta != nullptr) beta = load_strip(call.beta, problem.dtype, 0, weights);
  for (StripValues& values : rows) {
    const Statistics own = *statistics++;
    with_float_dtype(call.norm.f32_intermediate ? DType::kF32 : problem.dtype, [&](auto type) {
      for (int i = 0; i < strip.cols; ++i) {
        values[i] = round_to(type, normalized(values[i], own.mean, own.rsigma, gamma[i], beta[i]));
      }
    });
  }
}

template <Format kFormat>
void encode_columns(std::span<const StripValues> rows, const Strip& strip, Recipe recipe, const OutputMatrix& output) {
  const int cols = strip.cols;
  std::array<int32_t, Strip::kMaxCols> amax{};
  for (const StripValues& values : rows) {
    for (int i = 0; i < cols; ++i) amax[i] = std::max(amax[i], magnitude_bits(values[i]));
  }
  StripValues factors;
  for (int i = 0; i < cols; ++i) {
    const BlockScale scale = mx_block_scale(float_from_bits(amax[i]), element_of(kFormat), recipe);
    output.scale(strip.col + i, strip.row / kTaskRows) = scale.byte;
    factors[i] = scale.factor;
  }
  int64_t row = strip.row;
  for (const StripValues& values : rows) {
    uint8_t* const codes = output.codes_at(row++, strip.col);
    for (int i = 0; i < cols; ++i) codes[i] = encode(values[i] * factors[i], element_of(kFormat));
  }
}

template <Format kFormat>
void run_task(const Problem& problem, const NormCall& call, int64_t first_row) {
  const IeeeScope ieee;
  const bool normalises = call.norm.kind != NormKind::kNone;
  std::array<StripValues, kTaskRows> storage;
  const std::span rows(storage.data(), std::min<int64_t>(kTaskRows, problem.m - first_row));
  std::array<Statistics, kTaskRows> statistics;
  for (int i = 0; i < std::ssize(rows) && normalises; ++i) statistics[i] = measure_row(problem, call, first_row + i);
  const float global = call.rowwise.global_scale.read().value;
  for_each_strip_of_row(first_row, problem.k, [&](Strip strip) {
    for (int i = 0; i < std::ssize(rows); ++i) {
      rows[i] = load_strip(call.x(), problem.dtype, call.x_stride(), {first_row + i, strip.col, strip.cols});
    }
    if (normalises) normalize_strips(problem, call, strip, rows, statistics.data());
    for (int i = 0; i < std::ssize(rows) && call.has_rowwise(); ++i) {
      encode_strip<kFormat>(rows[i], strip, problem.recipe, global, call.rowwise.codes_at(first_row + i, strip.col),
                            [&](int64_t block, uint32_t byte) { call.rowwise.scale(first_row + i, block) = byte; });
    }
    if constexpr (!is_fp4(kFormat)) {
      if (call.has_columnwise()) encode_columns<kFormat>(rows, strip, problem.recipe, call.columnwise);
    }
  });
}

LaunchCode launch(const Problem& problem, const Device& /*device*/, const NormCall& call) {
  const auto task = with_format(problem.format, [](auto format) { return &run_task<format()>; });
  parallel_for(ceil_div(problem.m, kTaskRows), [&](int64_t index, int) { task(problem, call, index * kTaskRows); });
  for (const OutputMatrix& output : {call.rowwise, call.columnwise}) {
    for_each_padding_scale(output.scale_layout, output.lines(), output.blocks(),
                           [&](int64_t line, int64_t block) { output.scale(line, block) = 0; });
  }
  return 0;
}

LaunchCode launch_plain(const Problem& problem, const Device& /*device*/, const NormCall& call) {
  parallel_for(ceil_div(problem.m, kTaskRows), [&](int64_t task, int) {
    const IeeeScope ieee;
    for (int64_t row = task * kTaskRows; row < std::min((task + 1) * kTaskRows, problem.m); ++row) {
      const Statistics statistics = measure_row(problem, call, row);
      for_each_strip_of_row(row, problem.k, [&](Strip strip) {
        StripValues values = load_strip(call.x(), problem.dtype, call.x_stride(), strip);
        normalize_strips(problem, call, strip, {&values, 1}, &statistics);
        store_strip(call.output, problem.dtype, call.output_stride, strip, values);
      });
    }
  });
  return 0;
}

}  // namespace

std::span<const Kernel> norm_kernels() {
  static constexpr std::array kKernels{
      Kernel{.name = "cpu_norm", .needs = kAnyFormatAndFloat, .norm = launch},
      Kernel{.name = "cpu_plain_norm", .needs = kAnyFloat, .plain_norm = launch_plain}};
  return kKernels;
}

}  // namespace blockscale::cpu
