// An [m, k] matrix to and from a block-scaled format. NVFP4's global scale is given, so each is one pass.
#include "ops/quantize.h"

#include "harness/checks.h"
#include "harness/seeded_weights.h"
#include "harness/workloads/scaled_arrays.h"

namespace blockscale {
namespace {

Cost cost_of(const Problem& problem) {
  return {problem.m * problem.k * dtype_bytes(problem.dtype) + stored_bytes(problem.format, problem.m, problem.k)};
}

class QuantizeWorkload final : public Workload {
 public:
  QuantizeWorkload(const Problem& problem, const RunSettings& settings)
      : problem_(problem),
        settings_(settings),
        arena_(settings),
        input_(arena_.add(seeded_states(problem.dtype, problem.m, problem.k))),
        output_(arena_, problem.format, problem.m, problem.k) {}

  Cost cost() const override { return cost_of(problem_); }

  Outcome measure(const Kernel& kernel) override {
    const Recipe recipe = usual_recipe(problem_.format);
    const TimedCall call = [&](int64_t copy, void* stream) {
      quantize(settings_.device,
               {.output = output_.output(copy),
                .recipe = recipe,
                .dtype = problem_.dtype,
                .input = arena_.at(input_, copy),
                .stream = stream},
               kernel.name);
    };
    const auto value = [&](int64_t row, int64_t col) {
      return load_float(arena_.result(input_), problem_.dtype, row * problem_.k + col);
    };
    return arena_.measure({call, [&] { return quantizing_error(output_.result(), recipe, value).relative(); }, 0});
  }

 private:
  const Problem& problem_;
  const RunSettings& settings_;
  Arena arena_;
  Arena::Array input_;
  ScaledArrays output_;
};

class DequantizeWorkload final : public Workload {
 public:
  DequantizeWorkload(const Problem& problem, const RunSettings& settings)
      : problem_(problem),
        settings_(settings),
        seeded_(seeded_matrices(problem.format, problem.m, problem.k, 1, 1, 0)),
        source_(seeded_.linears.front().weight),
        arena_(settings),
        input_(arena_, source_),
        output_(arena_.add(problem.m * problem.k * dtype_bytes(problem.dtype))) {}

  Cost cost() const override { return cost_of(problem_); }

  Outcome measure(const Kernel& kernel) override {
    const TimedCall call = [&](int64_t copy, void* stream) {
      dequantize(
          settings_.device,
          {.input = input_.input(copy), .dtype = problem_.dtype, .output = arena_.at(output_, copy), .stream = stream},
          kernel.name);
    };
    return arena_.measure({call, [&] { return error(); }, tolerance_of(problem_.dtype)});
  }

 private:
  double error() const {
    SquaredError sums;
    for_each_slab(problem_.m, problem_.k, [&](int64_t first, int64_t count) {
      sums += squared_error(read_values(arena_.result(output_), problem_.dtype, first * problem_.k, count * problem_.k),
                            read_rows(source_, first, count));
    });
    return sums.relative();
  }

  const Problem& problem_;
  const RunSettings& settings_;
  SeededMatrices seeded_;
  const ScaledMatrix& source_;
  Arena arena_;
  ScaledArrays input_;
  Arena::Array output_;
};

}  // namespace

std::unique_ptr<Workload> make_quantize_workload(const Case& point, const RunSettings& settings) {
  return std::make_unique<QuantizeWorkload>(point.problem, settings);
}

std::unique_ptr<Workload> make_dequantize_workload(const Case& point, const RunSettings& settings) {
  return std::make_unique<DequantizeWorkload>(point.problem, settings);
}

}  // namespace blockscale
