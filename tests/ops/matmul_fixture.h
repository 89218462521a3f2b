// Seeded products of two block-scaled matrices on one kernel.
#pragma once

#include <cmath>
#include <deque>

#include "ops/matmul.h"
#include "reference/training.h"
#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/oriented.h"

namespace blockscale::test {

struct Side {
  Format format = Format::kMxfp8E4m3;
  bool columnwise = false;
  ScaleLayout layout = ScaleLayout::kLinear;
  bool folds = false;  // Only A says so, for both.
};

struct Job {
  int64_t m;
  int64_t n;
  int64_t k;
  Side a;
  Side b;
  Numbers numbers = Numbers::kExact;
  float alpha = 1;
  float beta = 0;
  bool has_bias = false;
  bool in_place = false;  // C is the output.
  Placement placement;
};

// With `few_bits` even the FP8 tensor cores sum exact numbers exactly.
inline HostMatrix seeded_side(Random& random, Numbers numbers, const Side& side, int64_t lines, int64_t k,
                              bool few_bits) {
  HostMatrix matrix(side.format, side.columnwise, side.layout, side.columnwise ? k : lines,
                    side.columnwise ? lines : k);
  const bool exact = numbers == Numbers::kExact;
  for (uint8_t& byte : matrix.codes) {
    const auto bits = static_cast<uint8_t>(random.bits());
    byte = is_fp4(side.format) ? bits
                               : encode(exact ? decode(bits % 16, e2m1()) : 3 * random.bell(), element_of(side.format));
  }
  const auto view = matrix.view<OutputMatrix>();
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t block = 0; block < view.blocks(); ++block) {
      const int mantissa = side.format == Format::kNvfp4 && !exact ? random.between(0, 7) : 0;
      view.scale(line, block) =
          power_of_two_scale(side.format, random.between(few_bits && exact ? -1 : -2, 0)) + mantissa;
    }
  }
  matrix.global_scale = exact ? std::ldexp(1.0F, random.between(-1, 1)) : 0.5F + random.uniform();
  matrix.shape.global_scale.divides = random.between(0, 1) == 1;
  return matrix;
}

// One product, on guarded and poisoned memory.
struct ProductTrial {
  ProductTrial(const Device& device, DType type, const Job& what, Random& random)
      : job(what),
        dtype(type),
        a(device, seeded_side(random, job.numbers, job.a, job.m, job.k, job.a.folds), job.placement, job.placement),
        b(device, seeded_side(random, job.numbers, job.b, job.n, job.k, job.a.folds), job.placement, job.placement),
        c_values(seeded_input(random, job.numbers, dtype, job.m * job.n)),
        bias_values(seeded_input(random, job.numbers, DType::kF32, job.n)),
        c(device, dtype, job.m, job.n, Poison::kNan, {.gap = 2 * job.placement.gap}),
        bias(device, DType::kF32, 1, job.n, Poison::kNan, job.placement),
        output(device, dtype, job.m, job.n, Poison::kNan, job.placement) {
    a.upload();
    b.upload();
    bias.write(bias_values);
    if (job.beta != 0) (job.in_place ? output : c).write(c_values);
  }

  MatmulOperands product() const {
    const Tensor& addend = job.in_place ? output : c;
    return {a.view<InputMatrix>(),
            b.view<InputMatrix>(),
            job.alpha,
            job.beta,
            addend.data(),
            addend.stride(),
            job.has_bias ? bias.as<float>() : nullptr,
            output.data(),
            output.stride()};
  }

  void expect_the_reference() const {
    SCOPED_TRACE(fmt::format("{} x {} x {}, a {}, column-wise {} and {}", job.m, job.n, job.k, name_of(job.a.format),
                             job.a.columnwise, job.b.columnwise));
    Values want = reference::matmul(a.host.view(), b.host.view());
    for (int64_t at = 0; at < std::ssize(want); ++at) {
      want[at] = job.alpha * want[at] + job.beta * c_values[at] + (job.has_bias ? bias_values[at % job.n] : 0);
    }
    const auto compare = job.numbers == Numbers::kExact ? same_when_rounded
                         : job.a.folds                  ? close_fp8_product
                                                        : close_product;
    EXPECT_TRUE(compare(output.read("the output"), want, std::max<int64_t>(job.n, 1), dtype));
  }

  Job job;
  DType dtype;
  DeviceMatrix a;
  DeviceMatrix b;
  Values c_values;
  Values bias_values;
  Tensor c;
  Tensor bias;
  Tensor output;
};

class Matmul : public KernelTest {
 protected:
  void SetUp() override {
    KernelTest::SetUp();
    if (!IsSkipped()) refuses({.op = Op::kMatmul, .format = format(), .dtype = dtype(), .may_fold = folds()});
  }

  static bool folds() { return GetParam().kernel.starts_with("sm90_folded"); }

  static Side own(ScaleLayout layout = ScaleLayout::kLinear) { return {format(), false, layout}; }

  // What A is, where a test has no reason to choose.
  static Side left(ScaleLayout layout = ScaleLayout::kLinear) {
    return {GetParam().a_format.value_or(format()), false, layout, folds()};
  }

  void run(std::span<const MatmulOperands> products, const std::function<void(const MatmulArgs&)>& call = {},
           std::span<const ScaledOutput> scaled_outputs = {}) const {
    MatmulArgs args{.dtype = dtype(), .products = products, .scaled_outputs = scaled_outputs, .may_fold = folds()};
    const GuardedScratch workspace(device(), matmul_workspace_bytes(device(), args, GetParam().kernel));
    args.workspace = workspace.data();
    args.workspace_bytes = workspace.bytes();
    call ? call(args) : matmul(device(), args, GetParam().kernel);
    workspace.expect_guards_intact("the workspace");
  }

  void check_group(const std::vector<Job>& jobs) {
    std::deque<ProductTrial> trials;
    std::vector<MatmulOperands> products;
    products.reserve(jobs.size());
    for (const Job& job : jobs) products.push_back(trials.emplace_back(device(), dtype(), job, random_).product());
    run(products);
    for (const ProductTrial& trial : trials) trial.expect_the_reference();
  }

  // Does nothing if the kernel is for another format of A.
  void check(Job job) {
    job.a.folds = folds();
    if (GetParam().a_format.value_or(job.a.format) == job.a.format) check_group({job});
  }

  Random random_{5};
};

// Each format meets one output type, since the two are handled far apart.
inline std::vector<KernelCase> matmul_cases() {
  std::vector<KernelCase> cases = forced_cases(Op::kMatmul);
  std::erase_if(cases, [](const KernelCase& one) {
    return (static_cast<int>(one.format) + 1) % 3 + 1 != static_cast<int>(one.dtype) &&
           !(one.format == Format::kMxfp8E4m3 && one.dtype == DType::kBf16);
  });
  return cases;
}

}  // namespace blockscale::test
