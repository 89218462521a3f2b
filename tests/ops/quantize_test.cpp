// Every quantize kernel writes the bytes of one plain loop over formats/scaling.h, and so the same as each other.
#include "ops/quantize.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <optional>

#include "base/limits.h"
#include "formats/scaling.h"
#include "support/flush_to_zero.h"
#include "support/guarded_matrix.h"
#include "support/kernel_cases.h"
#include "support/streams.h"
#include "support/trials.h"

namespace blockscale::test {
namespace {

struct Job {
  Format format;
  Recipe recipe;
  DType dtype;
  int64_t cols;
  ScaleLayout layout = ScaleLayout::kLinear;
  Placement placement;
  std::optional<float> given_global_scale;
};

struct Quantized {
  Bytes codes;
  Bytes scales;
  float global_scale = 1;
};

Quantized quantize_plainly(const Job& job, const Values& values) {
  const auto amax = [](std::span<const double> some, auto bits_of) {
    int32_t bits = 0;
    for (const double value : some) bits = std::max(bits, bits_of(static_cast<float>(value)));
    return float_from_bits(bits);
  };
  const int64_t size = block_size(job.format);
  const int64_t blocks = job.cols / size;
  Quantized result{Bytes(code_bytes(job.format, std::ssize(values))),
                   Bytes(scale_bytes(job.layout, std::ssize(values) / job.cols, blocks))};
  if (job.format == Format::kNvfp4) {
    result.global_scale =
        job.given_global_scale.value_or(nvfp4_global_scale(amax(values, finite_magnitude_bits), job.recipe));
  }
  for (int64_t block = 0; block * size < std::ssize(values); ++block) {
    const float block_amax = amax(std::span(values).subspan(block * size, size), magnitude_bits);
    const BlockScale scale = block_scale(job.format, job.recipe, block_amax, result.global_scale);
    result.scales[scale_offset(job.layout, blocks, block / blocks, block % blocks, blocks)] = scale.byte;
    for (int64_t i = block * size; i < (block + 1) * size; ++i) {
      const uint32_t code = encode(scale.apply(static_cast<float>(values[i])), element_of(job.format));
      result.codes[code_bytes(job.format, i)] |= code << (is_fp4(job.format) ? i % 2 * 4 : 0);
    }
  }
  return result;
}

testing::AssertionResult same_bytes(const Bytes& got, const Bytes& want) {
  const auto [mine, theirs] = std::ranges::mismatch(got, want);
  if (mine == got.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << fmt::format("byte {} is {:#x}, not {:#x}", mine - got.begin(), *mine, *theirs);
}

// One call, on guarded and poisoned memory.
struct QuantizeTrial {
  QuantizeTrial(const Device& device, const Job& what, const Values& values)
      : job(what),
        rows(std::ssize(values) / job.cols),
        input(device, job.dtype, rows, job.cols, Poison::kNoise, job.placement),
        output(device, job.format, job.layout, rows, job.cols, job.placement),
        args{.output = output.output,
             .recipe = job.recipe,
             .dtype = job.dtype,
             .input = input.data(),
             .input_stride = input.stride()} {
    input.write(values);
    if (job.format != Format::kNvfp4) return;
    args.output.global_scale.address = output.global_scale.as<float>();
    args.compute_global_scale = !job.given_global_scale;
    if (job.given_global_scale) output.global_scale.write(Values{*job.given_global_scale});
  }

  void expect_the_plain_result() const {
    SCOPED_TRACE(
        fmt::format("{} of [{}, {}], layout {}", name_of(job.recipe), rows, job.cols, static_cast<int>(job.layout)));
    const Quantized want = quantize_plainly(job, input.read("the input"));
    if (job.format == Format::kNvfp4) {
      EXPECT_EQ(output.global_scale.read("the global scale")[0], want.global_scale);
    }
    EXPECT_TRUE(same_bytes(output.scales.read("the scales"), want.scales));
    EXPECT_TRUE(same_bytes(output.codes.read("the codes"), want.codes));
    EXPECT_TRUE(input.is_unchanged());
  }

  Job job;
  int64_t rows;
  Tensor input;
  GuardedMatrix output;
  QuantizeArgs args;
};

class Quantize : public KernelTest {
 protected:
  static std::vector<Job> jobs(int64_t cols) {
    std::vector<Job> all;
    for (const Recipe recipe : kRecipes) {
      if (is_nvfp4_recipe(recipe) == (format() == Format::kNvfp4)) all.push_back({format(), recipe, dtype(), cols});
    }
    return all;
  }

  // Bell-shaped, under another power of two in each block.
  Values spread(int64_t count, int lowest_exponent = -12, int highest_exponent = 12) {
    Values values(count);
    int exponent = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (i % block() == 0) exponent = random.between(lowest_exponent, highest_exponent);
      values[i] = std::ldexp(random.bell(), exponent);
    }
    return values;
  }

  void check(const Job& job, const Values& values) const {
    const QuantizeTrial trial(device(), job, values);
    quantize(device(), trial.args, GetParam().kernel);
    trial.expect_the_plain_result();
  }

  Random random{3};
};

TEST_P(Quantize, EveryRecipeOnWideRangingBlocks) {
  for (const Job& job : jobs(9 * block())) check(job, spread(40 * job.cols));
}

// In order they are ties under every scale; shuffled, they are far below their block's amax, or beside a NaN.
TEST_P(Quantize, EverySixteenBitValue) {
  Values values;
  for (const int step : {1, 40503}) {
    for (uint32_t i = 0; i < 1 << 16; ++i) {
      const auto bits = static_cast<uint16_t>(i * step);
      values.push_back(dtype() == DType::kF16 ? f16_to_float(bits) : bf16_to_float(bits));
    }
  }
  for (Job job : jobs(1024)) {
    check(job, values);
    job.given_global_scale = 0.3F;
    if (format() == Format::kNvfp4) check(job, values);
  }
}

TEST_P(Quantize, RaggedShapesLayoutsAndOddAddresses) {
  for (const auto& [rows, blocks] : {std::pair{1, 1}, {3, 33}, {127, 4}, {128, 3}, {129, 5}, {300, 17}}) {
    Job job = jobs(blocks * block())[1];
    const Values values = spread(rows * job.cols);
    for (const ScaleLayout layout : {ScaleLayout::kLinear, ScaleLayout::kTiled128x4}) {
      for (const Placement placement : {Placement{}, Placement{.gap = 3, .offset = 1}}) {
        job.layout = layout;
        job.placement = placement;
        check(job, values);
      }
    }
  }
}

TEST_P(Quantize, ZerosAndSubnormalsWhateverTheCallersMode) {
  Device one_thread = device();
  one_thread.cores = 1;
  for (const Job& job : jobs(4 * block())) {
    for (const int exponent : {-200, -140, -125, -112}) {
      const QuantizeTrial trial(device(), job, spread(8 * job.cols, exponent - 6, exponent));
      {
        const FlushToZero flush;
        quantize(one_thread, trial.args, GetParam().kernel);
        EXPECT_TRUE(FlushToZero::is_on()) << "the caller's mode was not restored";
      }
      trial.expect_the_plain_result();
    }
  }
}

TEST_P(Quantize, NanAndInfinitySpoilTheirOwnBlockAlone) {
  for (const Job& job : jobs(3 * block())) {
    Values values(job.cols, 1.5);
    values[block() - 1] = std::numeric_limits<double>::quiet_NaN();
    values[2 * block()] = -std::numeric_limits<double>::infinity();
    const QuantizeTrial trial(device(), job, values);
    quantize(device(), trial.args, GetParam().kernel);
    InputMatrix matrix = trial.output.view;
    matrix.global_scale = {trial.args.output.global_scale.address, global_scale_divides(job.recipe)};
    const Tensor back(device(), DType::kBf16, 1, job.cols);
    dequantize(device(), {.input = matrix, .output = back.data()});
    const Values got = back.read("the output");
    for (int64_t i = 0; i < job.cols; ++i) ASSERT_TRUE(i / block() == 1 ? got[i] == 1.5 : std::isnan(got[i])) << i;
  }
}

TEST_P(Quantize, AnEmptyMatrixNeedsNoMemoryButStillGetsItsGlobalScale) {
  for (const auto& [rows, cols] : {std::pair{0, 64}, {5, 0}}) {
    QuantizeArgs args{
        .output = {.format = format(), .rows = rows, .cols = cols, .scale_layout = ScaleLayout::kTiled128x4},
        .recipe = jobs(0)[0].recipe,
        .dtype = dtype()};
    EXPECT_NO_THROW(quantize(device(), args, GetParam().kernel));
    if (format() != Format::kNvfp4) continue;
    const Tensor global_scale(device(), DType::kF32, 1, 1);
    args.output.global_scale.address = global_scale.as<float>();
    args.compute_global_scale = true;
    quantize(device(), args, GetParam().kernel);
    EXPECT_EQ(global_scale.read("the global scale")[0], 1);
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, Quantize, testing::ValuesIn(forced_cases(Op::kQuantize)),
                         testing::PrintToStringParamName());

class QuantizeAtLimits : public Quantize {};

TEST_P(QuantizeAtLimits, TheLongestRowsWithTheAmaxLast) {
  Values values = spread(5 * kMaxDimension);
  values.back() = 1e6;
  check(jobs(kMaxDimension)[0], values);
}

TEST_P(QuantizeAtLimits, RowsPast32BitOffsets) {
  const Job job = jobs(block())[0];
  const Values values = spread(FarRows::kRows * job.cols);
  const std::optional<FarRows> far = FarRows::make(device(), dtype(), values, job.cols);
  if (!far) GTEST_SKIP() << "too little memory";
  QuantizeTrial trial(device(), job, values);
  trial.args.input = far->input();
  trial.args.input_stride = FarRows::kStride;
  quantize(device(), trial.args);
  trial.expect_the_plain_result();

  const Tensor near(device(), dtype(), trial.rows, job.cols);
  dequantize(device(), {.input = trial.output.view, .output = near.data()});
  dequantize(device(), {.input = trial.output.view, .output = far->output(), .output_stride = FarRows::kStride});
  EXPECT_EQ(far->result(), near.read("the output"));
}

INSTANTIATE_TEST_SUITE_P(Devices, QuantizeAtLimits, testing::Values(KernelCase{.gpu = false}, KernelCase{.gpu = true}),
                         testing::PrintToStringParamName());

TEST(QuantizeOnGpu, ReplaysFromAGraphWithASmallerAmax) {
  SKIP_WITHOUT_GPU();
  QuantizeTrial trial(cuda_device(0), {Format::kNvfp4, Recipe::kModelOpt, DType::kBf16, 64}, Values(128, 1));
  const Stream stream;
  trial.args.stream = stream.get();
  const Graph graph(stream, [&] { quantize(cuda_device(0), trial.args); });
  for (const double value : {1e6, 3.0}) {
    trial.input.write(Values(128, value));
    graph.replay(stream);
    stream.synchronize();
    trial.expect_the_plain_result();
  }
}

TEST(QuantizeChecks, NameWhatIsWrong) {
  const QuantizeTrial trial(cpu_device(), {Format::kNvfp4, Recipe::kModelOpt, DType::kBf16, 64}, Values(128, 1));
  const auto with = [&](auto change) {
    QuantizeArgs args = trial.args;
    change(args);
    quantize(cpu_device(), args);
  };
  using A = QuantizeArgs&;
  EXPECT_REFUSED(with([](A a) { a.output.rows = kMaxTokens + 1; }), "rows is 16777217", "16777216");
  EXPECT_REFUSED(with([](A a) { a.output.cols = kMaxDimension + 16; }), "cols is 1048592", "1048576");
  EXPECT_REFUSED(with([](A a) { a.output.cols = 24; }), "cols is 24", "16");
  EXPECT_REFUSED(with([](A a) { a.output.format = {}; }), "format is 0");
  EXPECT_REFUSED(with([](A a) { a.dtype = DType::kI32; }), "dtype");
  EXPECT_REFUSED(with([](A a) { a.output.scale_layout = ScaleLayout{2}; }), "scale_layout is 2");
  EXPECT_REFUSED(with([](A a) { a.recipe = {}; }), "recipe is 0");
  EXPECT_REFUSED(with([](A a) { a.recipe = Recipe::kMxFloor; }), "'floor'", "nvfp4");
  EXPECT_REFUSED(with([](A a) { a.output.format = Format::kMxfp4; }), "'modelopt'", "mxfp4");
  EXPECT_REFUSED(with([](A a) { a.output.format = Format::kMxfp4, a.recipe = Recipe::kMxFloor; }), "no global scale");
  EXPECT_REFUSED(with([](A a) { a.output.global_scale.address = nullptr; }), "global_scale is null");
  EXPECT_REFUSED(with([](A a) { a.compute_global_scale = false; }), "global_scale is", "positive and finite");
  EXPECT_REFUSED(with([](A a) { a.output.codes_stride_bytes = 31; }), "codes", "stride of 31");
  EXPECT_REFUSED(with([](A a) { a.output.scales = nullptr; }), "scales is null");
  EXPECT_REFUSED(with([](A a) { a.input = a.output.codes; }), "codes overlaps input");
  EXPECT_REFUSED(with([](A a) { a.input = static_cast<const char*>(a.input) + 1; }), "input", "aligned");
  EXPECT_TRUE(trial.output.global_scale.is_unchanged());
}

}  // namespace
}  // namespace blockscale::test
