#include "ops/matmul.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "ops/quantize.h"
#include "reference/training.h"
#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/oriented.h"
#include "support/streams.h"

namespace blockscale::test {
namespace {

struct Side {
  Format format = Format::kMxfp8E4m3;
  bool columnwise = false;
  ScaleLayout layout = ScaleLayout::kLinear;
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

HostMatrix seeded_side(Random& random, Numbers numbers, const Side& side, int64_t lines, int64_t k) {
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
      view.scale(line, block) = power_of_two_scale(side.format, random.between(-2, 0)) + mantissa;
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
        a(device, seeded_side(random, job.numbers, job.a, job.m, job.k), job.placement, job.placement),
        b(device, seeded_side(random, job.numbers, job.b, job.n, job.k), job.placement, job.placement),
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
    const auto compare = job.numbers == Numbers::kExact ? same_when_rounded : close_product;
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
    if (!IsSkipped()) refuses({.op = Op::kMatmul, .format = format(), .dtype = dtype()});
  }

  static Side own(ScaleLayout layout = ScaleLayout::kLinear) { return {format(), false, layout}; }

  // What A is, where a test has no reason to choose.
  static Side left(ScaleLayout layout = ScaleLayout::kLinear) {
    return {GetParam().a_format.value_or(format()), false, layout};
  }

  void run(std::span<const MatmulOperands> products, const std::function<void(const MatmulArgs&)>& call = {},
           std::span<const ScaledOutput> scaled_outputs = {}) const {
    MatmulArgs args{.dtype = dtype(), .products = products, .scaled_outputs = scaled_outputs};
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
  void check(const Job& job) {
    if (GetParam().a_format.value_or(job.a.format) == job.a.format) check_group({job});
  }

  Random random_{5};
};

// Each format meets one output type, since the two are handled far apart.
std::vector<KernelCase> matmul_cases() {
  std::vector<KernelCase> cases = forced_cases(Op::kMatmul);
  std::erase_if(cases, [](const KernelCase& one) {
    return (static_cast<int>(one.format) + 1) % 3 + 1 != static_cast<int>(one.dtype) &&
           !(one.format == Format::kMxfp8E4m3 && one.dtype == DType::kBf16);
  });
  return cases;
}

INSTANTIATE_TEST_SUITE_P(Kernels, Matmul, testing::ValuesIn(matmul_cases()), testing::PrintToStringParamName());

TEST_P(Matmul, IsExactOnRaggedShapes) {
  for (const auto [m, n, blocks] : {std::array{1, 1, 1}, {7, 9, 3}, {129, 264, 2}, {257, 31, 15}, {64, 256, 4}}) {
    check({m, n, blocks * block(), left(), own()});
  }
}

TEST_P(Matmul, TakesEveryOtherFormatAndTiledScales) {
  for (const Format other : kFormats) {
    check({133, 40, 160, {other, false, ScaleLayout::kTiled128x4}, own(ScaleLayout::kTiled128x4)});
  }
}

// What Blackwell's kernels read in place, and beside it what they must copy first.
TEST_P(Matmul, IsExactOnWholeTilesOfScales) {
  for (const Placement placement : {Placement{}, {16, 16}, {32, 0}, {1, 0}}) {
    check({.m = 270,
           .n = 140,
           .k = 384,
           .a = left(ScaleLayout::kTiled128x4),
           .b = own(ScaleLayout::kTiled128x4),
           .placement = placement});
  }
}

TEST_P(Matmul, IsCloseOnOrdinaryNumbers) {
  check({70, 288, 1056, left(), own(), Numbers::kTrained, -0.37F, 1.25F, true});
  check({70, 256, 96, left(), own(), Numbers::kTrained, 0.37F, 0, true});
}

// The first product keeps its output and the last does not. The one between has no scaled output.
TEST_P(Matmul, QuantizesItsOutputAsTheQuantizerWould) {
  for (const Format to : kFormats) {
    const ScaleLayout layout = is_fp4(to) ? ScaleLayout::kTiled128x4 : ScaleLayout::kLinear;
    const ProductTrial kept(device(), dtype(), {37, 96, 64, left(), own(), Numbers::kTrained, 0.5F, 2, true}, random_);
    const ProductTrial plain(device(), dtype(), {5, 9, 32, left(), own()}, random_);
    HostMatrix want(to, false, layout, 37, 96);
    want.global_scale = 0.3F;
    const std::array<DeviceMatrix, 2> got{{{device(), want, {3, 1}}, {device(), want}}};
    std::array products{kept.product(), plain.product(), kept.product()};
    products[2].output = nullptr;
    run(products, {},
        std::array{ScaledOutput{0, got[0].view<OutputMatrix>(), usual_recipe(to)},
                   ScaledOutput{2, got[1].view<OutputMatrix>(), usual_recipe(to)}});
    kept.expect_the_reference();
    plain.expect_the_reference();

    const Values output = kept.output.read("the output");
    const std::vector<float> values(output.begin(), output.end());
    quantize(cpu_device(), {.output = want.view<OutputMatrix>(),
                            .recipe = usual_recipe(to),
                            .dtype = DType::kF32,
                            .input = values.data()});
    for (const DeviceMatrix& matrix : got) {
      const HostMatrix bytes = matrix.download("the scaled output");
      EXPECT_EQ(bytes.codes, want.codes) << name_of(to);
      EXPECT_EQ(bytes.scales, want.scales) << name_of(to);
    }
  }
}

TEST_P(Matmul, RefusesAScaledOutputBeforeItWrites) {
  const ProductTrial trial(device(), dtype(), {4, 64, 32, left(), own()}, random_);
  const DeviceMatrix matrix(device(), {Format::kMxfp4, false, ScaleLayout::kLinear, 4, 64});
  const auto run_with = [&](auto change) {
    ScaledOutput scaled{0, matrix.view<OutputMatrix>()};
    change(scaled);
    run(std::array{trial.product()}, {}, {&scaled, 1});
  };
  EXPECT_REFUSED(run_with([](ScaledOutput& one) { one.matrix.rows = 3; }), "scaled_output is [3, 64]", "[4, 64]");
  EXPECT_REFUSED(run_with([](ScaledOutput& one) { one.recipe = Recipe::kModelOpt; }), "modelopt", "mxfp4");
  EXPECT_REFUSED(run_with([](ScaledOutput& one) { one.matrix.scales = nullptr; }), "scaled_output.scales is null");
  EXPECT_REFUSED(run_with([](ScaledOutput& one) { one.matrix.scales = one.matrix.codes; }), "overlaps");
  EXPECT_TRUE(std::isnan(trial.output.read("the output")[0]));
}

TEST_P(Matmul, AddsCAndBiasAtAnyAlignment) {
  for (const Placement placement : {Placement{}, {3, 1}, {8, 8}}) {
    for (const bool in_place : {false, true})
      check({19, 77, 64, left(), own(), Numbers::kExact, 0.5F, -2, true, in_place, placement});
    check({19, 256, 64, left(), own(), Numbers::kExact, 2, 0, true, false, placement});
  }
}

TEST_P(Matmul, TakesColumnwiseOperands) {
  for (const ScaleLayout layout : {ScaleLayout::kLinear, ScaleLayout::kTiled128x4}) {
    for (const Format other : {Format::kMxfp8E4m3, Format::kMxfp8E5m2})
      check({160, 33, 96, {other, true, layout}, own()});
    if (is_fp4(format())) continue;
    const Side columns{format(), true, layout};
    const Side left_columns{left().format, true, layout};
    check({33, 160, 160, {}, columns});
    for (const int64_t k : {1, 31, 77, 129}) {
      check({.m = 96, .n = 288, .k = k, .a = left_columns, .b = columns, .placement = {k % 3, k % 2}});
    }
  }
}

TEST_P(Matmul, RunsAGroupOfDifferentShapes) {
  std::vector<Job> jobs;
  jobs.reserve(21);
  for (int64_t index = 0; index < 21; ++index) {
    jobs.push_back({index % 5 * 37, index == 7 ? 0 : 24 + index, index % 4 * 32, left(), own(), Numbers::kExact,
                    index % 2 == 0 ? 1.0F : -2.0F, index % 3 == 0 ? 1.0F : 0.0F, index % 2 == 1});
  }
  check_group(jobs);
}

// More tasks than any GPU has SMs, and more than one band of them.
TEST_P(Matmul, CoversALargeOutput) {
  if (format() != Format::kMxfp8E4m3 || dtype() != DType::kBf16 || !GetParam().gpu)
    GTEST_SKIP() << "one case is enough";
  check({2400, 2100, 96, left(), own()});
}

TEST_P(Matmul, IsExactOnTwoSms) {
  use_two_sms();
  check({530, 300, 416, left(), own()});
}

TEST_P(Matmul, KeepsANanScaleToItsOwnRow) {
  ProductTrial trial(device(), dtype(), {5, 8, 64, left(), own()}, random_);
  trial.a.host.view<OutputMatrix>().scale(3, 1) = format() == Format::kNvfp4 ? 0x7F : 0xFF;
  trial.a.upload();
  run(std::array{trial.product()});
  trial.expect_the_reference();
  EXPECT_TRUE(std::isnan(trial.output.read("the output")[3 * 8]));
}

TEST_P(Matmul, ReplaysFromAGraph) {
  if (!GetParam().gpu) GTEST_SKIP() << "the CPU has no graphs";
  ProductTrial trial(device(), dtype(), {40, 72, 128, left(), own()}, random_);
  run(std::array{trial.product()}, [&](MatmulArgs args) {
    const Stream stream;
    args.stream = stream.get();
    const Graph graph(stream, [&] { matmul(device(), args, GetParam().kernel); });
    std::ranges::reverse(trial.a.host.codes);
    trial.a.upload();
    graph.replay(stream);
    stream.synchronize();
  });
  trial.expect_the_reference();
}

TEST(MatmulChecks, NameWhatIsWrong) {
  Random random(1);
  const Device cpu = cpu_device();
  const ProductTrial trial(cpu, DType::kBf16, {32, 32, 64}, random);
  const GuardedScratch workspace(cpu, 1 << 20);
  const auto with = [&](auto change, int64_t workspace_bytes = 1 << 20) {
    std::array products{trial.product(), trial.product()};
    change(products[1]);
    matmul(cpu, {DType::kBf16, products, workspace.data(), workspace_bytes});
  };
  using P = MatmulOperands&;
  EXPECT_REFUSED(with([](P) {}, 100), "workspace_bytes is 100", "blockscale_matmul_workspace_bytes");
  EXPECT_REFUSED(with([](P p) { p.b.cols = 32; }), "products[1]", "a has k = 64", "b has k = 32");
  EXPECT_REFUSED(with([](P p) { p.a.cols = 48; }), "a.cols is 48");
  EXPECT_REFUSED(with([](P p) { p.b.format = Format::kMxfp4; }), "b is mxfp4", "first product's");
  EXPECT_REFUSED(with([](P p) { p.a.format = Format::kMxfp4, p.a.columnwise = true; }), "only MXFP8");
  EXPECT_REFUSED(with([](P p) { p.a.global_scale.address = &p.alpha; }), "no global scale");
  EXPECT_REFUSED(with([](P p) { p.a.scales = nullptr; }), "a.scales is null");
  EXPECT_REFUSED(with([](P p) { p.beta = 1, p.c = nullptr; }), "c is null");
  EXPECT_REFUSED(with([](P p) { p.beta = 1, p.c = static_cast<char*>(p.output) + 2; }), "output overlaps c");
  EXPECT_REFUSED(with([&](P p) { p.output = workspace.data(); }), "workspace overlaps output");
  EXPECT_TRUE(trial.output.is_unchanged());
}

}  // namespace
}  // namespace blockscale::test
