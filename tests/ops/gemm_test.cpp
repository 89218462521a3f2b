// Every GEMM kernel in the registry, forced by name, against the reference.
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numeric>

#include "base/limits.h"
#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/streams.h"
#include "support/trials.h"

namespace blockscale::test {
namespace {

using Sizes = std::vector<int64_t>;

struct Shape {
  int64_t n;
  int64_t k;
  int64_t groups = 0;
  bool has_bias = true;
};

class Gemm : public KernelTest {
 protected:
  // Nothing if the kernel turns the shape down. One that takes only groups gets a dense GEMM as one group.
  std::optional<SeededGemm> make(const Shape& shape, Numbers numbers = Numbers::kExact) const {
    GemmDesc desc{format(), dtype(), shape.n, shape.k, shape.groups, shape.has_bias, input_quant()};
    if (desc.groups == 0 && takes_only_groups()) desc.groups = 1;
    if (refuses(problem_of(desc))) return std::nullopt;
    if (on_fp8_cores() && numbers == Numbers::kExact) numbers = Numbers::kSparse;  // Whose sums they hold exactly.
    return std::optional<SeededGemm>(std::in_place, device(), desc, numbers, GetParam().kernel);
  }

  static testing::AssertionResult matches(const SeededGemm& gemm, const Values& got, const Values& want) {
    // These two give a block a scale that is no power of two, so nothing is exact with them.
    const bool exact =
        gemm.numbers != Numbers::kTrained && input_quant() != InputQuant::kInt8 && input_quant() != InputQuant::kNvfp4;
    const auto compare = exact ? same_when_rounded : on_fp8_cores() ? close_fp8_product : close_product;
    return compare(got, want, gemm.desc.n, dtype())
           << "\n  m = " << std::ssize(got) / gemm.desc.n << ", n = " << gemm.desc.n << ", k = " << gemm.desc.k
           << ", groups = " << gemm.desc.groups;
  }

  static testing::AssertionResult is_right(SeededGemm& gemm, int64_t m, const Sizes& sizes = {},
                                           const Surroundings& around = {}) {
    const Values input = gemm.input(m);
    return matches(gemm, gemm.run(input, sizes, around), gemm.expected(input, sizes));
  }

  static int64_t total(const Sizes& sizes) { return std::accumulate(sizes.begin(), sizes.end(), int64_t{0}); }
};

// ---- Streams and graphs. These come first, so that the capture is each kernel's first launch. ----

using GemmOnStreams = Gemm;

TEST_P(GemmOnStreams, IsCapturedColdAndReplayedWithOtherSizes) {
  auto gemm = make({136, 256, 4});
  if (!gemm) return;
  GemmTrial trial(*gemm, gemm->input(200), {50, 50, 50, 50});
  const Stream stream;
  const Graph graph(stream, [&] { trial.enqueue(stream.get()); });
  ASSERT_TRUE(is_right(*gemm, 500, {100, 200, 0, 200}));  // A larger call between capture and replay.
  for (const Sizes& sizes : {Sizes{50, 50, 50, 50}, Sizes{0, 199, 0, 1}, Sizes{3, 0, 9, 0}}) {
    const Values input = gemm->input(200);
    trial.input.write(input);
    trial.sizes.write(sizes);
    graph.replay(stream);
    stream.synchronize();
    ASSERT_TRUE(matches(*gemm, trial.result(), gemm->expected(input, sizes)));
  }
}

TEST_P(GemmOnStreams, IsCapturedAsADenseProduct) {
  auto gemm = make({136, 2048});
  if (!gemm) return;
  const Values input = gemm->input(9);
  const GemmTrial trial(*gemm, input);
  const Stream stream;
  const Graph graph(stream, [&] { trial.enqueue(stream.get()); });
  graph.replay(stream);
  stream.synchronize();
  EXPECT_TRUE(matches(*gemm, trial.result(), gemm->expected(input)));
}

TEST_P(GemmOnStreams, RunsOnTwoStreamsAtOnce) {
  auto gemm = make({520, 512, 3});
  if (!gemm) return;
  const std::array sizes{Sizes{100, 1, 60}, Sizes{2, 0, 3}};
  const std::array inputs{gemm->input(161), gemm->input(5)};
  const std::array<GemmTrial, 2> trials{{{*gemm, inputs[0], sizes[0]}, {*gemm, inputs[1], sizes[1]}}};
  const std::array<Stream, 2> streams;
  for (const Stream& stream : streams) stream.stall();
  for (int call = 0; call < 16; ++call) trials[call % 2].enqueue(streams[call % 2].get());
  for (const int i : {0, 1}) {
    streams[i].synchronize();
    EXPECT_TRUE(matches(*gemm, trials[i].result(), gemm->expected(inputs[i], sizes[i])));
  }
}

// With nothing between the launches, a kernel that starts early must still wait before it reads or writes.
TEST_P(GemmOnStreams, WaitsForTheCallThatMakesItsInput) {
  auto gemm = make({512, 512}, Numbers::kTrained);
  if (!gemm) return;
  const Values input = gemm->input(13);
  const Values want = gemm->run(gemm->run(gemm->run(input)));
  const GemmTrial trial(*gemm, input);
  const Stream stream;
  GemmArgs forth = trial.args(stream.get());
  GemmArgs back = forth;
  back.input = forth.output;
  back.output = trial.input.data();
  stream.stall();
  for (const GemmArgs& args : {forth, back, forth}) gemm->plan.run(gemm->weights, args);
  stream.synchronize();
  EXPECT_TRUE(same_values(trial.output.read("the output"), want, 512));
}

// Rows of an odd length share their cache lines between blocks.
TEST_P(GemmOnStreams, WaitsForTheCallThatItAddsTo) {
  auto gemm = make({331, 512}, Numbers::kTrained);
  if (!gemm) return;
  const GemmTrial trial(*gemm, gemm->input(13));
  const Stream stream;
  const auto sum_of_calls = [&](bool back_to_back) {
    const Tensor output(device(), DType::kF32, 13, 331);
    GemmArgs args = trial.args(stream.get());
    args.output = output.data();
    args.output_stride = output.stride();
    if (back_to_back) stream.stall();
    for (const float beta : {0.0F, 1.0F, 1.0F, 1.0F}) {
      args.linear = {1, beta, output.data(), output.stride(), DType::kF32};
      gemm->plan.run(gemm->weights, args);
      if (!back_to_back) stream.synchronize();
    }
    stream.synchronize();
    return output.read("the output");
  };
  EXPECT_TRUE(same_values(sum_of_calls(true), sum_of_calls(false), 331));
}

INSTANTIATE_TEST_SUITE_P(Kernels, GemmOnStreams, testing::ValuesIn(on_gpu(forced_cases(Op::kGemm))),
                         testing::PrintToStringParamName());

// ---- Dense ----

TEST_P(Gemm, IsExactOnOneTile) {
  auto gemm = make({64, 64, 0, false});
  if (!gemm) return;
  EXPECT_TRUE(is_right(*gemm, 8));
}

TEST_P(Gemm, IsExactAtEveryBatchSize) {
  auto gemm = make({77, 160});
  if (!gemm) return;
  const Values input = gemm->input(kBatchSizes.back());
  const Values want = gemm->expected(input);
  for (const int64_t m : kBatchSizes) {
    ASSERT_TRUE(matches(*gemm, gemm->run(repeated(input, m * 160)), repeated(want, m * 77)));
  }
}

TEST_P(Gemm, IsExactAtEveryWidth) {
  for (const int64_t n : {1, 2, 3, 8, 15, 17, 63, 64, 65, 127, 129, 192, 255, 257, 384, 520, 777}) {
    auto gemm = make({n, 96, 0, n % 2 == 1});
    if (!gemm) continue;
    ASSERT_TRUE(is_right(*gemm, 3));
    ASSERT_TRUE(is_right(*gemm, 50));
  }
}

TEST_P(Gemm, IsExactAtEveryDepth) {
  for (const int64_t blocks : {1, 2, 3, 4, 5, 7, 8, 9, 15, 17, 33, 45, 90, 129, 256}) {
    auto gemm = make({70, blocks * block()});
    if (!gemm) continue;
    ASSERT_TRUE(is_right(*gemm, 1));
    ASSERT_TRUE(is_right(*gemm, 19));
  }
}

TEST_P(Gemm, RoundsOnlyOnce) {
  for (const auto& [m, n, k] : {std::array{1, 300, 2880}, {16, 130, 4128}, {170, 140, 1056}}) {
    auto gemm = make({n, k}, Numbers::kTrained);
    if (!gemm) continue;
    EXPECT_TRUE(is_right(*gemm, m));
  }
}

// Enough tiles that each of a GPU's blocks takes several, with a K too short to hide a race between them.
TEST_P(Gemm, IsExactOverManyWaves) {
  const int64_t m = GetParam().gpu ? 4001 : 301;
  auto gemm = make({GetParam().gpu ? 1100 : 300, 96});
  if (!gemm) return;
  const Values pattern = gemm->input(101);
  EXPECT_TRUE(
      matches(*gemm, gemm->run(repeated(pattern, m * 96)), repeated(gemm->expected(pattern), m * gemm->desc.n)));
}

TEST_P(Gemm, IsExactOnTwoSms) {
  use_two_sms();
  if (auto dense = make({520, 416})) {
    EXPECT_TRUE(is_right(*dense, 530));
  }
}

// ---- Grouped ----

TEST_P(Gemm, IsExactInGroupsOnTwoSms) {
  use_two_sms();
  const Sizes sizes{170, 0, 5, 40, 1};
  if (auto grouped = make({520, 416, std::ssize(sizes)})) {
    EXPECT_TRUE(is_right(*grouped, total(sizes), sizes));
  }
}

TEST_P(Gemm, IsExactOnRaggedGroups) {
  const Sizes ragged{0, 1, 7, 8, 9, 0, 0, 16, 17, 49, 65, 97, 129, 161, 257, 0};
  auto gemm = make({70, 96, std::ssize(ragged)});
  if (!gemm) return;
  Sizes alternate(ragged.size());
  for (size_t group = 1; group < alternate.size(); group += 2) alternate[group] = 2;
  Sizes last_only(ragged.size());
  last_only.back() = 333;
  for (const Sizes& sizes : {ragged, alternate, last_only}) {
    ASSERT_TRUE(is_right(*gemm, total(sizes), sizes)) << testing::PrintToString(sizes);
  }
}

TEST_P(Gemm, IsExactOnTilesOfEveryHeight) {
  Sizes sizes;
  for (int64_t size = 8; size <= 256; size += 8) sizes.push_back(size - size / 8 % 3);
  auto gemm = make({20, 320, std::ssize(sizes)});
  if (!gemm) return;
  EXPECT_TRUE(is_right(*gemm, total(sizes), sizes));
}

// Many laps of a ring in each task, and several tasks for each block of a small GPU.
TEST_P(Gemm, IsRightOnALargeGroupedProblem) {
  const Sizes sizes{128, 1, 255, 0, 300, 84, 129, 127};
  if (!GetParam().gpu || format() != Format::kNvfp4 || dtype() != DType::kBf16) GTEST_SKIP() << "one format is enough";
  // At this depth only exact sums tell a fault from the FP8 tensor cores' truncation.
  auto gemm = make({768, 5120, std::ssize(sizes)}, on_fp8_cores() ? Numbers::kSparse : Numbers::kTrained);
  if (!gemm) return;
  EXPECT_TRUE(is_right(*gemm, total(sizes), sizes));
}

TEST_P(Gemm, TakesHostileGroupSizes) {
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
  constexpr int64_t kLeast = std::numeric_limits<int32_t>::min();
  auto gemm = make({40, 64, 4});
  if (!gemm) return;
  for (const Sizes& sizes : {Sizes{0, 0, 0, 0}, Sizes{1, 0, 2, 0}, Sizes{-1, 5, kLeast, 7}, Sizes{30, 300, 30, 30},
                             Sizes{3, kMost, kMost, kMost}, Sizes{kMost, kMost, 2, 5}, Sizes{-5, -5, -5, -5}}) {
    for (const int64_t m : {1, 11, 300}) ASSERT_TRUE(is_right(*gemm, m, sizes)) << testing::PrintToString(sizes);
  }
}

TEST_P(Gemm, TakesOneGroupAndTheMostGroups) {
  for (const int64_t groups : {int64_t{1}, kMaxExperts}) {
    auto gemm = make({3, block(), groups});
    if (!gemm) continue;
    Sizes sizes(groups);
    for (int64_t& size : sizes) size = std::max(gemm->random.between(-3, 2), 0);
    sizes.back() = 20;
    EXPECT_TRUE(is_right(*gemm, total(sizes) + 2, sizes));
  }
}

// ---- The epilogue ----

TEST_P(Gemm, BlendsIntoAnyTypeOfOutput) {
  for (const Sizes& sizes : {Sizes{}, Sizes{9, 30}}) {
    auto gemm = make({75, 64, std::ssize(sizes)});
    if (!gemm) continue;
    const int64_t rows = sizes.empty() ? 41 : total(sizes);
    const Values input = gemm->input(41);
    const Values c_values = seeded_input(gemm->random, Numbers::kExact, DType::kBf16, int64_t{41} * 75);
    const GemmTrial trial(*gemm, input, sizes);
    for (const DType type : {DType::kF32, DType::kBf16, DType::kF16}) {
      for (const auto& [alpha, beta, in_place] : {std::tuple{1.0F, 0.0F, false}, {-0.5F, 2, false}, {1, 1, true}}) {
        Tensor output(device(), type, 41, 75, Poison::kNan, {3, 1});
        Tensor separate(device(), type, 41, 75);
        Tensor& c = in_place ? output : separate;
        if (beta != 0) c.write(c_values);
        GemmArgs args = trial.args();
        args.output = output.data();
        args.output_stride = output.stride();
        args.linear = {alpha, beta, c.data(), c.stride(), type};
        gemm->plan.run(gemm->weights, args);
        Values want = gemm->expected(input, sizes);
        for (int64_t at = 0; at < rows * 75; ++at) want[at] = alpha * want[at] + beta * c_values[at];
        const bool exact = input_quant() != InputQuant::kInt8 && input_quant() != InputQuant::kNvfp4;
        ASSERT_TRUE((exact ? same_when_rounded : close_product)(output.read("the output"), want, 75, type))
            << name_of(type) << ", alpha = " << alpha << ", beta = " << beta;
      }
    }
  }
}

// ---- Memory ----

TEST_P(Gemm, TakesStridedInputAndMisalignedOutput) {
  for (const Shape& shape : {Shape{72, 3 * block()}, Shape{67, 128, 2}}) {
    auto gemm = make(shape);
    if (!gemm) continue;
    for (const Placement output : {Placement{8, 8}, {1, 0}, {0, 1}, {2, 2}, {4, 4}, {5, 3}}) {
      for (const int64_t m : {5, 70}) {
        const Sizes sizes = shape.groups > 0 ? Sizes{m / 2, m / 3} : Sizes{};
        ASSERT_TRUE(is_right(*gemm, m, sizes, {.input = {24, 8}, .output = output}))
            << "the output has a gap of " << output.gap << " and an offset of " << output.offset;
      }
    }
  }
}

TEST_P(Gemm, GivesTheSameBitsWhateverMemoryHeld) {
  for (const Shape& shape : {Shape{100, 1024 + block()}, Shape{100, 256 + block(), 3}}) {
    auto gemm = make(shape, Numbers::kTrained);
    if (!gemm) continue;
    for (const int64_t m : {3, 90}) {
      const Sizes sizes = shape.groups > 0 ? Sizes{m / 3, 0, m / 2} : Sizes{};
      const Values input = gemm->input(m);
      const Values first = gemm->run(input, sizes);
      ASSERT_TRUE(matches(*gemm, first, gemm->expected(input, sizes)));
      for (const Poison poison : {Poison::kZeros, Poison::kNoise}) {
        const GemmTrial trial(*gemm, input, sizes, {.poison = poison, .input = {.gap = 8}});
        for (int call = 0; call < 2; ++call) {
          trial.enqueue();
          ASSERT_TRUE(same_values(trial.result(), first, 100));
        }
      }
    }
  }
}

TEST_P(Gemm, ConfinesNanAndInfinityToTheirRows) {
  const int64_t k = 5 * block();
  auto gemm = make({50, k, 2});
  if (!gemm) return;
  const Sizes sizes{9, 12};
  Values input = gemm->input(23);
  Values want = gemm->run(input, sizes);
  ASSERT_TRUE(matches(*gemm, want, gemm->expected(input, sizes)));
  input[2 * k] = input[9 * k + k - 1] = input[22 * k] = std::nan("");  // Row 22 is in no group, and stays zero.
  input[14 * k + 1] = std::numeric_limits<double>::infinity();
  const Values got = gemm->run(input, sizes);
  for (int64_t col = 0; col < 50; ++col) {
    want[2 * 50 + col] = want[9 * 50 + col] = std::nan("");
    EXPECT_FALSE(std::isfinite(want[14 * 50 + col] = got[14 * 50 + col]));
  }
  EXPECT_TRUE(same_values(got, want, 50));
}

TEST_P(Gemm, KeepsANanInItsRowOfADenseProduct) {
  const int64_t k = 65 * block();
  auto gemm = make({50, k});
  if (!gemm) return;
  Values input = gemm->input(19);
  Values want = gemm->run(input);
  ASSERT_TRUE(matches(*gemm, want, gemm->expected(input)));
  input[2 * k] = input[9 * k + k - 1] = std::nan("");
  for (int64_t col = 0; col < 50; ++col) want[2 * 50 + col] = want[9 * 50 + col] = std::nan("");
  EXPECT_TRUE(same_values(gemm->run(input), want, 50));
}

TEST_P(Gemm, ReachesRowsPastThirtyTwoBits) {
  for (const Sizes& sizes : {Sizes{}, Sizes{4, 1}, Sizes{1, 2}}) {
    auto gemm = make({40, 64, std::ssize(sizes)});
    if (!gemm) continue;
    const Values input = gemm->input(FarRows::kRows);
    const auto far = FarRows::make(device(), dtype(), input, 40);
    if (!far) GTEST_SKIP() << "too little memory";
    const GemmTrial trial(*gemm, input, sizes);
    GemmArgs args = trial.args();
    args.input = far->input();
    args.output = far->output();
    args.input_stride = args.output_stride = FarRows::kStride;
    gemm->plan.run(gemm->weights, args);
    EXPECT_TRUE(matches(*gemm, far->result(), gemm->expected(input, sizes)));
  }
}

// Under the smaller scale most blocks are cut off at 448 * 6, as they were when the checkpoint was evaluated.
TEST_P(Gemm, QuantizesUnderAStaticScale) {
  if (input_quant() != InputQuant::kNvfp4Static) GTEST_SKIP() << "only one mode has such a scale";
  for (const float scale : {0x1.8p-6F, 0x1.8p-12F}) {
    const GemmDesc desc{format(), dtype(), 136, 1056, takes_only_groups() ? 1 : 0, true, input_quant(), false, scale};
    SeededGemm gemm(device(), desc, Numbers::kTrained, GetParam().kernel);
    const Values input = gemm.input(19);
    const Values got = gemm.run(input);
    EXPECT_TRUE(close_product(got, gemm.expected(input), desc.n, dtype()));
    EXPECT_FALSE(close_product(got, reference::linear(gemm.linears[0], input, InputQuant::kNvfp4), desc.n, dtype()));
  }
}

// The sum is far past FP16's range until the global scale is applied.
TEST_P(Gemm, ScalesBeforeItRounds) {
  auto gemm = make({16, 512, 0, false});
  if (!gemm) return;
  ScaledMatrix& weight = gemm->linears[0].weight;
  const bool nvfp4 = format() == Format::kNvfp4;
  for (int64_t row = 0; row < weight.rows; ++row) {
    for (int64_t at = 0; at < weight.blocks(); ++at) set_scale(weight, row, at, nvfp4 ? 0x7E : 110);
  }
  weight.global_scale = {nvfp4 ? 0x1p-25F : 1};
  gemm->weights = gemm->plan.pack(gemm->linears);
  Values input = gemm->input(4);
  for (double& value : input) value *= 16384;
  EXPECT_TRUE(matches(*gemm, gemm->run(input), gemm->expected(input)));
}

INSTANTIATE_TEST_SUITE_P(Kernels, Gemm, testing::ValuesIn(forced_cases(Op::kGemm)), testing::PrintToStringParamName());

// ---- With the choice left to the plan ----

using PlannedGemm = Gemm;

TEST_P(PlannedGemm, ServesEveryBatchSizeFromOnePacking) {
  auto gemm = make({130, 192, 2});
  for (const int64_t m : kBatchSizes) {
    ASSERT_TRUE(is_right(*gemm, m, {m / 4, m - m / 4})) << gemm->plan.kernel_for(gemm->weights, m).name;
  }
}

// Each scale is packed on its own, so that a fast layout takes all those that it claims to hold.
TEST_P(PlannedGemm, DecodesEveryCodeUnderEveryScale) {
  WeightStore store;
  const int64_t n = every_code(store, format(), 0, false).weight.rows;
  auto gemm = make({n, block(), 0, false});
  // Rows of small and of large inputs bring the products of extreme scales back into the output's range.
  const double large = dtype() == DType::kF16 ? 0x1p14 : 0x1p40;
  Values input;
  for (const double value : {1.0, 1 / large, large}) input.insert(input.end(), block(), value);
  const GemmTrial trial(*gemm, input);
  const Buffer storage(device(), gemm->plan.packed_bytes());
  for (uint32_t byte = 0; byte < 256; ++byte) {
    for (const auto& [anchored, with_nans] : {std::pair{false, false}, {true, false}, {false, true}}) {
      gemm->linears = {every_code(store, format(), byte, anchored, with_nans)};
      gemm->weights = gemm->plan.pack(gemm->linears, storage.data());
      trial.enqueue();
      const Values got = trial.output.read("the output");
      Values want = gemm->expected(input);
      // A weight that FP32 cannot hold may decode to infinity, however small the input.
      for (int64_t col = 0; col < n; ++col) {
        if (std::isinf(static_cast<float>(want[col])) && std::isinf(got[n + col])) want[n + col] = want[col];
      }
      ASSERT_TRUE(matches(*gemm, got, want))
          << "a column is a code; the scale byte is " << byte << (anchored ? ", beside a scale of 1" : "")
          << "; the kernel is " << gemm->plan.kernel_for(gemm->weights, 3).name;
    }
  }
}

// A few rows that the FP8 layout cannot fold are patched. Many send the matrix to the 16-bit kernels.
TEST_P(PlannedGemm, TakesFp8ActivationsWhetherOrNotTheScalesFold) {
  if (!GetParam().gpu || format() != Format::kMxfp4) GTEST_SKIP() << "only MXFP4 folds into FP8, on a GPU";
  const bool has_fp8_kernels = device().features.contains(Feature::kWgmma);
  for (const auto& [depth, rows] : {std::pair{11, 9}, {12, 1}, {12, 9}}) {
    SeededGemm gemm(device(), {format(), dtype(), 70, 4128, 0, true, InputQuant::kFp8}, Numbers::kSparse);
    const ScaledMatrix& weight = gemm.linears[0].weight;
    for (int64_t row = 70 - rows; row < 70; ++row) {
      for (int64_t col = 0; col < weight.cols; ++col) set_code(weight, row, col, col == 0 || col == 32 ? 2 : 0);
      set_scale(weight, row, 0, 127);
      set_scale(weight, row, 1, 127 - depth);
    }
    gemm.weights = gemm.plan.pack(gemm.linears);
    const std::string_view kernel = gemm.plan.kernel_for(gemm.weights, 40).name;
    EXPECT_EQ(kernel.starts_with("sm90_mxfp4_fp8_"), has_fp8_kernels && (depth == 11 || rows == 1)) << kernel;
    EXPECT_EQ(kernel.ends_with("_patched"), has_fp8_kernels && rows == 1) << kernel;
    EXPECT_TRUE(is_right(gemm, 40)) << kernel;
  }
}

TEST_P(PlannedGemm, PacksScatteredAndTiledSources) {
  for (const ScaleLayout layout : {ScaleLayout::kLinear, ScaleLayout::kTiled128x4}) {
    auto gemm = make({131, 5 * block(), 2});
    std::vector<Linear> sources;
    for (const Linear& linear : gemm->linears) sources.push_back(gemm->store.scattered(linear, layout));
    const GuardedScratch storage(device(), gemm->plan.packed_bytes());
    gemm->weights = gemm->plan.pack(sources, storage.data());
    storage.expect_guards_intact("the weights' storage");
    EXPECT_TRUE(is_right(*gemm, 9, {4, 5}));
  }
}

TEST_P(PlannedGemm, ReportsBadGroupSizesOnRequest) {
  setenv("BLOCKSCALE_CHECK_GROUP_SIZES", "1", 1);
  auto gemm = make({8, 64, 3});
  unsetenv("BLOCKSCALE_CHECK_GROUP_SIZES");
  EXPECT_TRUE(is_right(*gemm, 9, {4, 0, 5}));
  EXPECT_REFUSED(gemm->run(gemm->input(9), {4, -1, 5}), "group_sizes[1] is -1");
  EXPECT_REFUSED(gemm->run(gemm->input(9), {4, 1, 5}), "add up to 10", "m is 9");
}

TEST_P(PlannedGemm, SucceedsOnNothing) {
  const auto no_rows = make({8, 64, 2});
  EXPECT_EQ(no_rows->plan.workspace_bytes(0), 0);
  EXPECT_NO_THROW(no_rows->plan.run(no_rows->weights, {}));
  const auto no_columns = make({0, 64});
  EXPECT_EQ(no_columns->plan.packed_bytes(), 0);
  EXPECT_NO_THROW(no_columns->plan.run(no_columns->weights, {.m = 5}));
}

INSTANTIATE_TEST_SUITE_P(Devices, PlannedGemm, testing::ValuesIn(planned_cases()), testing::PrintToStringParamName());

// ---- At the limits, with the other dimensions tiny ----

using GemmAtLimits = Gemm;

TEST_P(GemmAtLimits, TakesTheLargestN) {
  auto gemm = make({kMaxDimension, block()});
  EXPECT_TRUE(is_right(*gemm, 2));
}

TEST_P(GemmAtLimits, TakesTheLargestK) {
  auto gemm = make({2, kMaxDimension});
  EXPECT_TRUE(is_right(*gemm, 2));
}

TEST_P(GemmAtLimits, TakesTheLargestM) {
  constexpr int64_t kPeriod = 1021;
  auto gemm = make({1, block()});
  const Values pattern = gemm->input(kPeriod);
  const GemmTrial small(*gemm, pattern);
  const int64_t row_bytes = block() * dtype_bytes(dtype());
  const Buffer input(device(), kMaxTokens * row_bytes);
  copy_bytes(device(), input.data(), small.input.data(), kPeriod * row_bytes);
  for (int64_t done = kPeriod * row_bytes; done < input.bytes(); done *= 2) {
    copy_bytes(device(), input.data() + done, input.data(), std::min(done, input.bytes() - done));
  }
  const Tensor output(device(), dtype(), 1, kMaxTokens);
  const Buffer workspace(device(), gemm->plan.workspace_bytes(kMaxTokens));
  gemm->plan.run(gemm->weights, {.m = kMaxTokens,
                                 .input = input.data(),
                                 .output = output.data(),
                                 .workspace = {workspace.data(), workspace.bytes()}});
  EXPECT_TRUE(matches(*gemm, output.read("the output"), repeated(gemm->expected(pattern), kMaxTokens)));
}

// Every group but the last is the same matrix, so that only the packed copy is large.
TEST_P(GemmAtLimits, ReachesWeightsPastThirtyTwoBits) {
  if (GetParam().gpu) GTEST_SKIP() << "packing 4 GiB for a GPU takes too long";
  auto gemm = make({1024, 1024, 2});
  const Values input = gemm->input(2);
  const Values want = gemm->expected(input, {1, 1});
  std::vector<Linear> linears(kMaxExperts, gemm->linears[0]);
  linears.back() = gemm->linears[1];
  gemm->desc.groups = kMaxExperts;
  gemm->plan = GemmPlan(device(), gemm->desc);
  gemm->weights = gemm->plan.pack(linears);
  ASSERT_GT(gemm->weights.bytes, int64_t{1} << 32);
  Sizes sizes(kMaxExperts);
  sizes.front() = sizes.back() = 1;
  EXPECT_TRUE(matches(*gemm, gemm->run(input, sizes), want));
}

INSTANTIATE_TEST_SUITE_P(Devices, GemmAtLimits, testing::Values(KernelCase{.gpu = false}, KernelCase{.gpu = true}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace blockscale::test
