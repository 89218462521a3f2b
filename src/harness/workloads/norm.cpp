// RMSNorm of an [m, k] matrix fused with quantizing, and its backward pass.
#include "ops/norm.h"

#include <algorithm>

#include "base/random.h"
#include "harness/checks.h"
#include "harness/workloads/scaled_arrays.h"
#include "reference/training.h"

namespace blockscale {
namespace {

using reference::Values;

constexpr int64_t kFloatBytes = sizeof(float);

// What both directions read.
class NormWorkload : public Workload {
 protected:
  NormWorkload(const Problem& asked, const RunSettings& where)
      : problem(asked),
        settings(where),
        matrix_bytes(problem.m * problem.k * dtype_bytes(problem.dtype)),
        arena(settings),
        input(arena.add(seeded_states(problem.dtype, problem.m, problem.k))),
        gamma(arena.add(problem.k * dtype_bytes(problem.dtype))),
        rsigma(arena.add(problem.m * kFloatBytes)) {
    Random random(problem.k);
    for (int64_t col = 0; col < problem.k; ++col) {
      store_float(arena.initial(gamma), problem.dtype, col, 0.5F + random.uniform());
    }
    gamma_values = read_values(arena.initial(gamma), problem.dtype, 0, problem.k);
    for_each_slab(problem.m, problem.k, [&](int64_t first, int64_t count) {
      const Values slab = reference::normalize({}, rows_of(arena.initial(input), first, count), gamma_values).rsigma;
      wanted_rsigma.insert(wanted_rsigma.end(), slab.begin(), slab.end());
    });
  }

  Values rows_of(const void* matrix, int64_t first, int64_t count) const {
    return read_values(matrix, problem.dtype, first * problem.k, count * problem.k);
  }
  int64_t common_bytes() const {
    return matrix_bytes + problem.k * dtype_bytes(problem.dtype) + problem.m * kFloatBytes;
  }

  const Problem& problem;
  const RunSettings& settings;
  int64_t matrix_bytes;
  Arena arena;
  Arena::Array input;
  Arena::Array gamma;
  Arena::Array rsigma;
  Values gamma_values;
  Values wanted_rsigma;
};

class Forward final : public NormWorkload {
 public:
  Forward(const Case& point, const RunSettings& where) : NormWorkload(point.problem, where) {
    outputs_.emplace_back(arena, problem.format, problem.m, problem.k);
    if (point.pass == NormPass::kTrain) outputs_.emplace_back(arena, problem.format, problem.m, problem.k, true);
  }

  Cost cost() const override {
    return {common_bytes() + std::ssize(outputs_) * stored_bytes(problem.format, problem.m, problem.k)};
  }

  Outcome measure(const Kernel& kernel) override {
    const bool columnwise = outputs_.size() > 1;
    const TimedCall call = [&](int64_t copy, void* stream) {
      norm(settings.device,
           {.dtype = problem.dtype,
            .recipe = problem.recipe,
            .columnwise = columnwise,
            .call = {.input = arena.at(input, copy),
                     .gamma = arena.at(gamma, copy),
                     .rowwise = outputs_.front().output(copy),
                     .columnwise = columnwise ? outputs_.back().output(copy) : OutputMatrix{},
                     .rsigma = arena.at<float>(rsigma, copy),
                     .stream = stream}},
           kernel.name);
    };
    return arena.measure({call, [&] { return error(); }, tolerance_of(DType::kF32)});
  }

 private:
  // The last bit of rsigma can move a code, so the codes are checked against the kernel's own.
  double error() const {
    const float* const found = arena.result<float>(rsigma);
    const auto value = [&](int64_t row, int64_t col) {
      const float x = load_float(arena.result(input), problem.dtype, row * problem.k + col);
      return round_to(problem.dtype, normalized(x, 0, found[row], static_cast<float>(gamma_values[col]), kNoBeta));
    };
    SquaredError codes;
    for (const ScaledArrays& output : outputs_) codes += quantizing_error(output.result(), problem.recipe, value);
    return codes.relative() + reference::relative_error(read_values(found, DType::kF32, 0, problem.m), wanted_rsigma);
  }

  std::vector<ScaledArrays> outputs_;  // Along rows, and perhaps down columns.
};

class Backward final : public NormWorkload {
 public:
  Backward(const Case& point, const RunSettings& where)
      : NormWorkload(point.problem, where),
        // Seeded in another shape, or it would be the input.
        grad_output_(arena.add(seeded_states(problem.dtype, 2 * problem.m, problem.k / 2))),
        grad_input_(arena.add(matrix_bytes)),
        grad_gamma_(arena.add(problem.k * kFloatBytes)) {
    for (int64_t row = 0; row < problem.m; ++row) {
      store_float(arena.initial(rsigma), DType::kF32, row, static_cast<float>(wanted_rsigma[row]));
    }
  }

  Cost cost() const override { return {common_bytes() + 2 * matrix_bytes + problem.k * kFloatBytes}; }

  Outcome measure(const Kernel& kernel) override {
    NormBackwardArgs args{.dtype = problem.dtype, .rows = problem.m, .cols = problem.k};
    const Workspace workspace = arena.workspace(norm_backward_workspace_bytes(settings.device, args, kernel.name));
    args.workspace_bytes = workspace.bytes;
    const TimedCall call = [&](int64_t copy, void* stream) {
      args.call = {.input = arena.at(input, copy),
                   .gamma = arena.at(gamma, copy),
                   .rsigma = arena.at<float>(rsigma, copy),
                   .grad_output = arena.at(grad_output_, copy),
                   .grad_input = arena.at(grad_input_, copy),
                   .grad_gamma = arena.at<float>(grad_gamma_, copy),
                   .workspace = static_cast<std::byte*>(workspace.data),
                   .stream = stream};
      norm_backward(settings.device, args, kernel.name);
    };
    return arena.measure({call, [&] { return error(); }, tolerance_of(problem.dtype)});
  }

 private:
  double error() const {
    SquaredError inputs;
    Values wanted_gamma(problem.k);
    for_each_slab(problem.m, problem.k, [&](int64_t first, int64_t count) {
      const reference::NormGradients wanted =
          reference::norm_gradients({}, rows_of(arena.result(input), first, count), gamma_values,
                                    rows_of(arena.result(grad_output_), first, count));
      inputs += squared_error(rows_of(arena.result(grad_input_), first, count), wanted.input);
      for (int64_t col = 0; col < problem.k; ++col) wanted_gamma[col] += wanted.gamma[col];
    });
    const Values found_gamma = read_values(arena.result(grad_gamma_), DType::kF32, 0, problem.k);
    return inputs.relative() + reference::relative_error(found_gamma, wanted_gamma);
  }

  Arena::Array grad_output_;
  Arena::Array grad_input_;
  Arena::Array grad_gamma_;
};

}  // namespace

std::unique_ptr<Workload> make_norm_workload(const Case& point, const RunSettings& settings) {
  if (point.pass == NormPass::kBackward) return std::make_unique<Backward>(point, settings);
  return std::make_unique<Forward>(point, settings);
}

}  // namespace blockscale
