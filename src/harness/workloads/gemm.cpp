// Dense and grouped GEMM: on packed weights, on two block-scaled operands, and in cuBLAS.
//
// The check covers every row at the price of a few. A product is linear in A's rows, so a weighted sum of a band of
// the output's rows must be the reference's answer for the same sum of A's rows.
#include "ops/gemm.h"

#include <algorithm>
#include <cmath>

#include "base/random.h"
#include "harness/checks.h"
#include "harness/cublas.h"
#include "harness/seeded_weights.h"
#include "harness/workloads/scaled_arrays.h"
#include "ops/matmul.h"
#include "ops/quantize.h"

namespace blockscale {
namespace {

using reference::Values;

struct Product {
  ProductSize size;
  int64_t bands = 0;
  // In elements, within the arrays that hold all the products' plain operands and outputs.
  int64_t a_offset = 0;
  int64_t b_offset = 0;
  int64_t output_offset = 0;
  SeededMatrices a;  // If it is block-scaled.
  SeededMatrices b;
  Values wanted;  // [bands, n]

  bool is_empty() const { return size.m == 0 || size.n == 0; }
  const ScaledMatrix& scaled_a() const { return a.linears.front().weight; }
  const ScaledMatrix& scaled_b() const { return b.linears.front().weight; }
};

HiddenStates seeded_values(DType dtype, int64_t count) {
  constexpr int64_t kWidth = 4099;  // A prime, so that no two rows of a matrix are alike.
  return seeded_states(dtype, ceil_div(count, kWidth), kWidth);
}

class GemmWorkload final : public Workload {
 public:
  GemmWorkload(const Case& point, const RunSettings& settings)
      : point_(point), settings_(settings), dtype_(point.problem.dtype) {
    for (const ProductSize& size : point.products()) add_product(size);
    if (!point.a_format) input_ = seeded_values(dtype_, a_values_);
    if (point.beta != 0) addend_ = seeded_values(dtype_, output_values_);
    for (Product& product : products_) {
      if (!product.is_empty()) product.wanted = reference_of(product, point_.problem.input_quant);
    }
  }

  Cost cost() const override {
    Cost cost;
    for (const Product& product : products_) {
      if (product.is_empty()) continue;
      const auto [m, n, k] = product.size;
      cost.bytes += point_.a_format ? stored_bytes(*point_.a_format, m, k) : m * k * dtype_bytes(dtype_);
      cost.bytes +=
          stored_bytes(point_.problem.format, n, k) + (point_.beta != 0 ? 2 : 1) * m * n * dtype_bytes(dtype_);
      cost.flops += 2 * static_cast<double>(m * n) * static_cast<double>(k);
    }
    return cost;
  }

  Outcome measure(const Kernel& kernel) override {
    return point_.a_format ? measure_matmul(kernel) : measure_packed(kernel);
  }

  Outcome measure_cublas(Cublas& cublas) override {
    const DType operands = dtype_ == DType::kF16 ? DType::kF16 : DType::kBf16;
    const int64_t operand_bytes = dtype_bytes(operands);
    Arena arena(settings_);
    const Arena::Array a = point_.a_format ? arena.add(a_values_ * operand_bytes) : arena.add(input_);
    const Arena::Array b = arena.add(b_values_ * operand_bytes);
    const Arena::Array output = point_.beta != 0 ? arena.add(addend_) : add_output(arena);  // It adds in place.
    for (const Product& product : products_) {
      const auto decode = [&](const ScaledMatrix& matrix, Arena::Array array, int64_t offset) {
        dequantize_weight(matrix, operands, arena.initial(array) + offset * operand_bytes);
      };
      if (point_.a_format) decode(product.scaled_a(), a, product.a_offset);
      decode(product.scaled_b(), b, product.b_offset);
    }
    // Products of one size are one batched call.
    const int64_t batch = point_.ragged_sizes.empty() ? point_.groups : 1;
    const Product& second = products_[batch > 1 ? 1 : 0];
    const TimedCall call = [&](int64_t copy, void* stream) {
      for (const Product& product : std::span(products_).first(products_.size() / batch)) {
        if (product.is_empty()) continue;
        cublas.gemm({.size = product.size,
                     .operands = operands,
                     .dtype = dtype_,
                     .a = arena.at(a, copy) + product.a_offset * operand_bytes,
                     .b = arena.at(b, copy) + product.b_offset * operand_bytes,
                     .output = arena.at(output, copy) + product.output_offset * dtype_bytes(dtype_),
                     .alpha = point_.alpha,
                     .beta = point_.beta,
                     .batch = batch,
                     .a_step = second.a_offset,
                     .b_step = second.b_offset,
                     .output_step = second.output_offset},
                    stream);
      }
    };
    const auto error = [&] { return error_of(arena.result(output), InputQuant::kAsGiven); };
    return arena.measure({call, error, tolerance_of(operands), point_.beta == 0});
  }

 private:
  void add_product(const ProductSize& size) {
    constexpr int64_t kCheckedMultiplies = 200'000'000;
    const auto [m, n, k] = size;
    const int64_t bands = kCheckedMultiplies / std::max<int64_t>(n * k * point_.groups, 1);
    const uint64_t seed = 2 * products_.size();
    Product& product = products_.emplace_back(
        Product{size, std::min(m, std::clamp<int64_t>(bands, 4, 256)), a_values_, b_values_, output_values_});
    if (point_.a_format) product.a = seeded_matrices(*point_.a_format, m, k, 1, 1, seed + 1);
    product.b = seeded_matrices(point_.problem.format, n, k, 1, 1 / std::sqrt(static_cast<double>(k)), seed);
    // With packed weights the groups' rows lie end to end. Separate matrices are aligned, as an allocator's are.
    const int64_t step = point_.a_format ? kBufferAlignment : 1;
    a_values_ += round_up(m * k, step);
    b_values_ += round_up(n * k, step);
    output_values_ += round_up(m * n, step);
  }

  Arena::Array add_output(Arena& arena) const { return arena.add(output_values_ * dtype_bytes(dtype_)); }

  // Tensor cores round their sums towards zero, so in FP32 the error grows with K.
  double tolerance() const {
    const double summing = dtype_ == DType::kF32 ? std::ldexp(static_cast<double>(point_.size.k), -25) : 0;
    return std::max(tolerance_of(dtype_), summing);
  }

  Outcome measure_packed(const Kernel& kernel) const {
    const Problem& problem = point_.problem;
    const bool grouped = problem.op == Op::kGroupedGemm;
    const GemmPlan plan(
        settings_.device,
        {problem.format, dtype_, problem.n, problem.k, grouped ? problem.groups : 0, false, problem.input_quant},
        kernel.name);
    std::vector<Linear> linears;
    for (const Product& product : products_) linears.push_back(product.b.linears.front());
    PackedWeights packed = plan.pack(linears);
    const std::vector<int32_t> group_sizes(problem.groups, static_cast<int32_t>(point_.size.m));

    Arena arena(settings_);
    const Arena::Array weights = arena.add(packed.bytes);
    copy_bytes(settings_.device, arena.initial(weights), packed.data, packed.bytes);
    packed.owned = {};
    const Arena::Array input = arena.add(input_);
    const Arena::Array sizes = arena.add(group_sizes.data(), problem.groups * int64_t{sizeof(int32_t)});
    const Arena::Array output = add_output(arena);
    const Workspace workspace = arena.workspace(plan.workspace_bytes(problem.m));
    const TimedCall call = [&](int64_t copy, void* stream) {
      packed.data = arena.at(weights, copy);
      plan.run(packed, {.m = problem.m,
                        .input = arena.at(input, copy),
                        .output = arena.at(output, copy),
                        .group_sizes = grouped ? arena.at<int32_t>(sizes, copy) : nullptr,
                        .workspace = workspace,
                        .stream = stream});
    };
    return arena.measure(
        {call, [&] { return error_of(arena.result(output), {problem.input_quant, packed.rounding()}); }, tolerance()});
  }

  Outcome measure_matmul(const Kernel& kernel) const {
    Arena arena(settings_);
    std::vector<std::pair<ScaledArrays, ScaledArrays>> operands;
    std::vector<MatmulOperands> calls;
    // As a program for that kernel would hold them.
    const ScaleLayout layout = kernel.reads_tiled_scales ? ScaleLayout::kTiled128x4 : ScaleLayout::kLinear;
    for (const Product& product : products_) {
      const auto [m, n, k] = product.size;
      operands.push_back({ScaledArrays(arena, product.scaled_a(), layout, point_.a_columnwise),
                          ScaledArrays(arena, product.scaled_b(), layout, point_.b_columnwise)});
      calls.push_back({.a = {.format = *point_.a_format, .rows = m, .cols = k},
                       .b = {.format = point_.problem.format, .rows = n, .cols = k},
                       .alpha = point_.alpha,
                       .beta = point_.beta});
    }
    const Arena::Array addend = arena.add(addend_);
    const Arena::Array output = add_output(arena);
    const Workspace workspace = arena.workspace(matmul_workspace_bytes(settings_.device, {dtype_, calls}, kernel.name));
    const TimedCall call = [&](int64_t copy, void* stream) {
      for (size_t i = 0; i < calls.size(); ++i) {
        const int64_t offset_bytes = products_[i].output_offset * dtype_bytes(dtype_);
        calls[i].a = operands[i].first.input(copy);
        calls[i].b = operands[i].second.input(copy);
        calls[i].c = point_.beta != 0 ? arena.at(addend, copy) + offset_bytes : nullptr;
        calls[i].output = arena.at(output, copy) + offset_bytes;
      }
      matmul(settings_.device, {dtype_, calls, workspace.data, workspace.bytes, stream}, kernel.name);
    };
    return arena.measure({call, [&] { return error_of(arena.result(output)); }, tolerance()});
  }

  // [bands, cols], from read(first row, count). Quantizing activations is not linear, so then one row stands for each
  // band. The others count with weight 0, which lets a NaN through.
  template <class Read>
  Values band_sums(const Product& product, int64_t cols, const Read& read) const {
    const bool is_linear = point_.problem.input_quant == InputQuant::kAsGiven;
    const auto band_of = [&](int64_t row) { return row * product.bands / product.size.m; };
    Values sums(product.bands * cols);
    for_each_slab(product.size.m, cols, [&](int64_t first, int64_t count) {
      const Values slab = read(first, count);
      for (int64_t row = first; row < first + count; ++row) {
        Random random(row);
        const double size = 0.5 + random.uniform();
        const double weight = is_linear ? std::copysign(size, random.bell()) : band_of(row + 1) - band_of(row);
        double* const band = &sums[band_of(row) * cols];
        for (int64_t col = 0; col < cols; ++col) band[col] += weight * slab[(row - first) * cols + col];
      }
    });
    return sums;
  }

  Values band_sums(const Product& product, int64_t cols, const void* data, int64_t offset) const {
    return band_sums(product, cols, [&](int64_t first, int64_t count) {
      return read_values(data, dtype_, offset + first * cols, count * cols);
    });
  }

  Values reference_of(const Product& product, reference::Quantizing quantizing) const {
    const auto read_a = [&](int64_t first, int64_t count) { return read_rows(product.scaled_a(), first, count); };
    const Values a = point_.a_format ? band_sums(product, product.size.k, read_a)
                                     : band_sums(product, product.size.k, input_.values.data(), product.a_offset);
    Values wanted = reference::linear(product.b.linears.front(), a, quantizing);
    for (double& value : wanted) value *= point_.alpha;
    if (point_.beta == 0) return wanted;
    const Values c = band_sums(product, product.size.n, addend_.values.data(), product.output_offset);
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] += point_.beta * c[i];
    return wanted;
  }

  // The worst product's, so that a large one cannot hide a small one.
  double error_of(const void* output) const { return error_of(output, point_.problem.input_quant); }
  double error_of(const void* output, reference::Quantizing quantizing) const {
    double worst = 0;
    for (const Product& product : products_) {
      if (product.is_empty()) continue;
      const Values got = band_sums(product, product.size.n, output, product.output_offset);
      const bool known = quantizing.input == point_.problem.input_quant && quantizing.weights == WeightRounding::kNone;
      worst =
          std::max(worst, reference::relative_error(got, known ? product.wanted : reference_of(product, quantizing)));
    }
    return worst;
  }

  const Case& point_;
  const RunSettings& settings_;
  DType dtype_;
  std::vector<Product> products_;
  int64_t a_values_ = 0;
  int64_t b_values_ = 0;
  int64_t output_values_ = 0;
  HiddenStates input_;   // A, unless it is block-scaled.
  HiddenStates addend_;  // C, unless beta is 0.
};

}  // namespace

std::unique_ptr<Workload> make_gemm_workload(const Case& point, const RunSettings& settings) {
  return std::make_unique<GemmWorkload>(point, settings);
}

}  // namespace blockscale
