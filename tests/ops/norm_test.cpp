// A norm kernel's statistics are close to float64's. Given them, its bytes are those of plain loops over formats/.
#include "ops/norm.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/scaling.h"
#include "reference/training.h"
#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/oriented.h"
#include "support/streams.h"

namespace blockscale::test {
namespace {

struct Job {
  int64_t rows;
  int64_t cols;
  Norm norm;
  bool rowwise = true;
  bool columnwise = true;  // Where the format allows it.
  bool residual = false;
  bool in_place = false;  // The sum replaces the residual.
  ScaleLayout layout = ScaleLayout::kLinear;
  bool strided = false;
  Recipe recipe = Recipe::kMxRceil;
};

// `y` is [rows, cols].
HostMatrix quantize_plainly(HostMatrix matrix, Recipe recipe, const std::vector<float>& y) {
  const auto view = matrix.view<OutputMatrix>();
  const int64_t size = block_size(view.format);
  for (int64_t line = 0; line < view.lines(); ++line) {
    const auto index = [&](int64_t at) { return view.columnwise ? at * view.cols + line : line * view.cols + at; };
    for (int64_t first = 0; first < view.length(); first += size) {
      const int64_t end = std::min(first + size, view.length());
      int32_t amax = 0;
      for (int64_t at = first; at < end; ++at) amax = std::max(amax, magnitude_bits(y[index(at)]));
      const BlockScale scale = block_scale(view.format, recipe, float_from_bits(amax), matrix.global_scale);
      view.scale(line, first / size) = scale.byte;
      for (int64_t at = first; at < end; ++at) {
        const uint32_t code = encode(scale.apply(y[index(at)]), element_of(view.format));
        matrix.codes[code_bytes(view.format, index(at))] |= code << (is_fp4(view.format) ? at % 2 * 4 : 0);
      }
    }
  }
  return matrix;
}

testing::AssertionResult same_bytes(const Bytes& got, const Bytes& want, int64_t cols) {
  if (got == want) return testing::AssertionSuccess();
  return same_values(Values(got.begin(), got.end()), Values(want.begin(), want.end()), cols);
}

HostMatrix blank_output(const Job& job, Format format, bool columnwise) {
  HostMatrix matrix(format, columnwise, job.layout, job.rows, job.cols);
  if (format == Format::kNvfp4) matrix.global_scale = 0.003F;
  return matrix;
}

// One call, on guarded and poisoned memory.
struct NormTrial {
  NormTrial(const Device& device, Format format, DType dtype, const Job& what)
      : job(what),
        input(device, dtype, job.rows, job.cols, Poison::kNan, placement(8)),
        residual(device, dtype, job.rows, job.cols, Poison::kNan, placement(16)),
        sum(device, dtype, job.rows, job.cols, Poison::kNan, placement(24)),
        gamma(device, dtype, 1, job.cols),
        beta(device, dtype, 1, job.cols),
        rsigma(device, DType::kF32, job.rows, 1),
        mean(device, DType::kF32, job.rows, 1),
        rows(device, blank_output(job, format, false), placement(16), placement(1)),
        cols(device, blank_output(job, format, true), placement(32), placement(3)) {
    Random random(job.rows, job.cols);
    input_values = seeded_input(random, Numbers::kTrained, dtype, job.rows * job.cols);
    for (int64_t at = 0; at < std::ssize(input_values); ++at) {  // Rows and blocks of many sizes, off centre.
      const double size = std::ldexp(1.0, static_cast<int>(at / job.cols % 7 + at % job.cols / 32 % 3) - 4);
      input_values[at] = rounded((input_values[at] + 0.25) * size, dtype);
    }
    input.write(input_values);
    if (job.residual)
      residual.write(residual_values = seeded_input(random, Numbers::kTrained, dtype, job.rows * job.cols));
    gamma.write(seeded_input(random, Numbers::kTrained, dtype, job.cols));
    beta.write(seeded_input(random, Numbers::kTrained, dtype, job.cols));

    const bool normalises = job.norm.kind != NormKind::kNone;
    const bool centres = job.norm.kind == NormKind::kLayer;
    args = {dtype,
            format == Format::kNvfp4 ? Recipe::kModelOpt : job.recipe,
            job.rowwise || is_fp4(format),
            job.columnwise && !is_fp4(format),
            {.norm = job.norm,
             .input = input.data(),
             .input_stride = input.stride(),
             .residual = job.residual ? residual.data() : nullptr,
             .residual_stride = residual.stride(),
             .sum = job.residual ? summed().data() : nullptr,
             .sum_stride = summed().stride(),
             .gamma = normalises ? gamma.data() : nullptr,
             .beta = centres && job.rows % 2 == 1 ? beta.data() : nullptr,
             .rowwise = rows.view<OutputMatrix>(),
             .columnwise = cols.view<OutputMatrix>(),
             .rsigma = normalises ? rsigma.as<float>() : nullptr,
             .mean = centres ? mean.as<float>() : nullptr}};
  }

  Placement placement(int64_t step) const { return job.strided ? Placement{step, step} : Placement{}; }
  const Tensor& summed() const { return job.in_place ? residual : sum; }

  Values expected_x() const {
    Values x = input_values;
    if (!job.residual) return x;
    for (size_t at = 0; at < x.size(); ++at) x[at] = rounded(x[at] + residual_values[at], args.dtype);
    EXPECT_TRUE(same_values(summed().read("the sum"), x, job.cols));
    return x;
  }

  std::vector<float> expected_y() const {
    const Values x = expected_x();
    std::vector<float> y(x.begin(), x.end());
    if (job.norm.kind == NormKind::kNone) return y;
    const Values weights = gamma.read("gamma");
    const Values shifts = args.call.beta != nullptr ? beta.read("beta") : Values(job.cols, -0.0);
    const Values means = args.call.mean != nullptr ? mean.read("the mean") : Values(job.rows);
    const Values rsigmas = rsigma.read("rsigma");
    const reference::Normalized exact = reference::normalize(job.norm, x, weights, shifts);
    for (int64_t row = 0; row < job.rows; ++row) {
      if (std::isnan(exact.rsigma[row])) {
        EXPECT_TRUE(std::isnan(rsigmas[row])) << "row " << row;
      } else {
        EXPECT_NEAR(rsigmas[row], exact.rsigma[row], 2e-6 * exact.rsigma[row]) << "row " << row;
        EXPECT_NEAR(means[row], exact.mean[row], 2e-6 / exact.rsigma[row]) << "row " << row;
      }
      for (int64_t col = 0; col < job.cols; ++col) {
        const auto weight = static_cast<float>(weights[col]);
        float& value = y[row * job.cols + col];
        value = (value - static_cast<float>(means[row])) * static_cast<float>(rsigmas[row]);
        value = value * (job.norm.zero_centered_gamma ? 1 + weight : weight) + static_cast<float>(shifts[col]);
        if (!job.norm.f32_intermediate) value = static_cast<float>(rounded(value, args.dtype));
      }
    }
    return y;
  }

  void expect_the_plain_result() const {
    SCOPED_TRACE(fmt::format("[{}, {}], kind {}, f32 {}, residual {}, outputs {} {}, layout {}", job.rows, job.cols,
                             static_cast<int>(job.norm.kind), job.norm.f32_intermediate, job.residual, args.rowwise,
                             args.columnwise, static_cast<int>(job.layout)));
    const std::vector<float> y = expected_y();
    for (const DeviceMatrix* output : {&rows, &cols}) {
      if (!(output == &rows ? args.rowwise : args.columnwise)) continue;
      const char* name = output == &rows ? "row-wise" : "column-wise";
      const HostMatrix got = output->download(name);
      const HostMatrix want = quantize_plainly(output->host, args.recipe, y);
      EXPECT_TRUE(same_bytes(got.scales, want.scales, want.scale_cols)) << name << " scales";
      EXPECT_TRUE(same_bytes(got.codes, want.codes, code_bytes(want.shape.format, job.cols))) << name << " codes";
    }
    EXPECT_TRUE(input.is_unchanged());
  }

  Job job;
  Values input_values;
  Values residual_values;
  Tensor input;
  Tensor residual;
  Tensor sum;
  Tensor gamma;
  Tensor beta;
  Tensor rsigma;
  Tensor mean;
  DeviceMatrix rows;
  DeviceMatrix cols;
  NormArgs args;
};

class FusedNorm : public KernelTest {
 protected:
  void SetUp() override {
    KernelTest::SetUp();
    if (!IsSkipped()) refuses({.op = Op::kNorm, .format = format(), .dtype = dtype()});
  }

  void run(const NormTrial& trial) const {
    norm(device(), trial.args, GetParam().kernel);
    trial.expect_the_plain_result();
  }
  void check(const Job& job) const { run({device(), format(), dtype(), job}); }
  static bool is_main_case() { return format() == Format::kMxfp8E4m3 && dtype() == DType::kBf16; }
};

INSTANTIATE_TEST_SUITE_P(Kernels, FusedNorm, testing::ValuesIn(forced_cases(Op::kNorm)),
                         testing::PrintToStringParamName());

TEST_P(FusedNorm, GivesThePlainBytesOnSeededShapesAndOptions) {
  Random random(static_cast<int>(format()), static_cast<int>(dtype()));
  const auto flip = [&] { return random.between(0, 1) == 1; };
  for (int round = 0; round < (is_main_case() ? 72 : 12); ++round) {
    const auto kind = static_cast<NormKind>(round % 4 % 3);
    const int outputs = random.between(1, 3);
    check({.rows = round % 5 == 0 ? 64 : random.between(1, 140),
           .cols = round % 5 == 0 ? 512 : block() * random.between(1, round % 7 == 0 ? 90 : 12),
           .norm = {kind, flip(), flip(), flip() ? 1e-5F : 0.25F},
           .rowwise = (outputs & 1) != 0,
           .columnwise = (outputs & 2) != 0,
           .residual = kind != NormKind::kNone && round % 4 != 0 && flip(),
           .in_place = flip(),
           .layout = flip() ? ScaleLayout::kLinear : ScaleLayout::kTiled128x4,
           .strided = flip()});
  }
}

TEST_P(FusedNorm, EvaluatesAsItTrainsAtEveryWidth) {
  if (!is_main_case()) GTEST_SKIP() << "the width matters to one case";
  int round = 0;
  for (const int64_t cols : {32, 1024, 2880, 4096, 4128, 6144, 7168, 16384, 16416, 32768}) {
    for (const bool f32 : {false, true}) {
      const NormKind kind = ++round % 3 == 0 ? NormKind::kLayer : NormKind::kRms;
      Job job{cols % 2048 == 0 || cols == 7168 ? 32 : 35, cols, {.kind = kind, .f32_intermediate = f32}};
      const NormTrial training(device(), format(), dtype(), job);
      job.columnwise = false;
      const NormTrial evaluation(device(), format(), dtype(), job);
      run(training);
      run(evaluation);
      EXPECT_TRUE(same_values(evaluation.rsigma.read("rsigma"), training.rsigma.read("rsigma"), 1)) << cols;
    }
  }
}

TEST_P(FusedNorm, KeepsZerosInfinitiesAndNansToTheirBlocks) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  constexpr int64_t kCols = 192;
  for (const NormKind kind : {NormKind::kRms, NormKind::kNone}) {
    for (const int variant : {0, 1, 2, 3}) {
      NormTrial trial(device(), format(), dtype(),
                      {.rows = 100, .cols = kCols, .norm = {kind, false, variant % 2 == 1}, .columnwise = variant < 2});
      Values& x = trial.input_values;
      std::fill_n(x.begin(), 32 * kCols, 0.0);
      x[3] = -0.0;
      std::fill_n(x.begin() + 40 * kCols + 32, 32, 0.0);
      x[70 * kCols + 5] = -kInfinity;
      x[97 * kCols + 100] = std::nan("");
      trial.input.write(x);
      Values gamma = trial.gamma.read("gamma");
      gamma[130] = kInfinity;
      gamma[170] = rounded(dtype() == DType::kF16 ? 6e4 : 3e38, dtype());
      for (int col = 64; col < 96; ++col) gamma[col] = rounded(gamma[col] * 0x1p-120, dtype());
      trial.gamma.write(gamma);
      run(trial);
    }
  }
}

// Every BF16 bit pattern is some block's largest value.
TEST_P(FusedNorm, ScalesEveryBf16Magnitude) {
  if (!is_main_case()) GTEST_SKIP() << "the packed arithmetic is one case's";
  constexpr int64_t kCols = 8192;
  NormTrial trial(device(), format(), dtype(), {128, kCols, {NormKind::kNone}});
  for (int64_t at = 0; at < std::ssize(trial.input_values); ++at) {
    const int64_t bits = std::max<int64_t>(at / 32 - at % 32 * 61, 0) + at % 3 / 2 * 0x8000;
    trial.input_values[at] = bf16_to_float(static_cast<uint16_t>(bits));
  }
  trial.input.write(trial.input_values);
  run(trial);
}

TEST_P(FusedNorm, FollowsEveryRecipeAndAnyWidth) {
  if (format() == Format::kNvfp4 || GetParam().kernel == "cuda_norm_bf16") GTEST_SKIP() << "it has one recipe here";
  for (const Recipe recipe : kRecipes) {
    if (!is_nvfp4_recipe(recipe)) check({.rows = 33, .cols = 96, .recipe = recipe});
  }
  check({2, 32768 + 32});
}

TEST_P(FusedNorm, ReplaysFromAGraph) {
  if (!GetParam().gpu) GTEST_SKIP() << "the CPU has no graphs";
  NormTrial trial(device(), format(), dtype(), {.rows = 40, .cols = 7168, .layout = ScaleLayout::kTiled128x4});
  const Stream stream;
  trial.args.call.stream = stream.get();
  const Graph graph(stream, [&] { norm(device(), trial.args, GetParam().kernel); });
  std::ranges::reverse(trial.input_values);
  trial.input.write(trial.input_values);
  graph.replay(stream);
  stream.synchronize();
  trial.expect_the_plain_result();
}

TEST(NormChecks, NameWhatIsWrong) {
  const NormTrial trial(cpu_device(), Format::kMxfp8E4m3, DType::kBf16, {4, 64});
  const auto with = [&](auto change) {
    NormArgs args = trial.args;
    change(args, args.call);
    norm(cpu_device(), args);
  };
  using A = NormArgs&;
  using C = NormCall&;
  EXPECT_REFUSED(with([](A a, C) { a.rowwise = a.columnwise = false; }), "both null");
  EXPECT_REFUSED(with([](A a, C) { a.dtype = DType::kI32; }), "dtype");
  EXPECT_REFUSED(with([](A a, C) { a.recipe = Recipe::kModelOpt; }), "recipe 'modelopt'");
  EXPECT_REFUSED(with([](A, C c) { c.norm.kind = static_cast<NormKind>(3); }), "kind is 3");
  EXPECT_REFUSED(with([](A, C c) { c.norm.epsilon = -1; }), "epsilon is -1");
  EXPECT_REFUSED(with([](A, C c) { c.norm.kind = NormKind::kNone; }), "gamma is given", "no norm");
  EXPECT_REFUSED(with([](A, C c) { c.norm.kind = NormKind::kLayer; }), "mean is null");
  EXPECT_REFUSED(with([](A, C c) { c.beta = c.gamma; }), "beta is given", "LayerNorm");
  EXPECT_REFUSED(with([](A, C c) { c.residual = c.input; }), "sum is null");
  EXPECT_REFUSED(with([](A, C c) { c.rowwise.cols = 48; }), "rowwise.cols is 48");
  EXPECT_REFUSED(with([](A, C c) { c.columnwise.rows = 3; }), "rowwise is mxfp8 [4, 64]", "[3, 64]");
  EXPECT_REFUSED(with([](A, C c) { c.columnwise.format = Format::kMxfp4; }), "only MXFP8");
  EXPECT_REFUSED(with([](A, C c) { c.columnwise.codes = c.rowwise.codes; }), "columnwise.codes overlaps rowwise.codes");
  EXPECT_REFUSED(with([](A, C c) { c.input_stride = 63; }), "input", "stride of 63");
  with([](A, C c) { c.rowwise.rows = c.columnwise.rows = 0, c.input = nullptr; });
  EXPECT_TRUE(trial.rsigma.is_unchanged());
}

}  // namespace
}  // namespace blockscale::test
