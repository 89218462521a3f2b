#include <algorithm>

#include "ops/matmul_fixture.h"
#include "ops/quantize.h"
#include "support/streams.h"

namespace blockscale::test {
namespace {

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

// A linear layer's three products, as training makes them. A workspace that stays as it was shows that none was copied.
TEST_P(Matmul, ReadsTrainingsOperandsInPlace) {
  const Problem problem{.op = Op::kMatmul, .format = format(), .dtype = dtype(), .may_fold = folds()};
  if (!supported_kernels(problem, device(), GetParam().kernel).front()->reads_tiled_scales || is_fp4(format()))
    GTEST_SKIP() << "it copies every operand, or is not for training";
  for (const auto& [of_a, of_b] : {std::pair{false, false}, {false, true}, {true, true}}) {
    const Side a{left().format, of_a, ScaleLayout::kTiled128x4};
    const ProductTrial trial(device(), dtype(), {160, 288, 384, a, {format(), of_b, ScaleLayout::kTiled128x4}},
                             random_);
    const MatmulOperands product = trial.product();
    run({&product, 1}, [&](const MatmulArgs& args) {
      const std::vector<uint8_t> before(args.workspace_bytes, 0xA5);
      std::vector<uint8_t> after(before.size());
      copy_bytes(device(), args.workspace, before.data(), args.workspace_bytes);
      matmul(device(), args, GetParam().kernel);
      copy_bytes(device(), after.data(), args.workspace, args.workspace_bytes);
      EXPECT_TRUE(after == before);
    });
    trial.expect_the_reference();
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

// These lines of B cannot share a scale, and those of its second tile can.
TEST_P(Matmul, KeepsEachColumnToItsOwnScale) {
  if (format() == Format::kNvfp4 || dtype() == DType::kF16) GTEST_SKIP() << "it has too little range";
  ProductTrial trial(device(), dtype(), {70, 200, 288, left(), own()}, random_);
  const auto b = trial.b.host.view<OutputMatrix>();
  for (int64_t at = 0; at < 128 * b.blocks(); ++at) b.scale(at % 128, at / 128) -= at % 128 % 7 * 6;
  b.scale(5, 8) = 0xFF;
  trial.b.upload();
  run(std::array{trial.product()});
  trial.expect_the_reference();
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
  EXPECT_REFUSED(with([](P p) { p.a_values = DType::kI32; }), "a_unquantized");
  EXPECT_REFUSED(with([](P p) { p.a_values = DType::kF32, p.a.format = Format::kMxfp4; }), "only MXFP8");
  EXPECT_REFUSED(with([](P p) { p.b_values = DType::kF32; }), "b.codes", "stride");
  const int32_t size = 1;
  EXPECT_REFUSED(with([&](P p) { p.group_sizes = &size; }), "groups is 0");
  EXPECT_REFUSED(with([](P p) { p.groups = 1; }), "group_sizes is null");
  EXPECT_REFUSED(with([](P p) { p.groups = 3; }), "b has 32 rows", "3 matrices");
  EXPECT_REFUSED(with([](P p) { p.groups = 2, p.b.columnwise = true; }), "16 rows", "whole blocks");
  EXPECT_REFUSED(with([](P p) { p.groups = 1, p.a.columnwise = true; }), "b must be column-wise");
  EXPECT_REFUSED(with([](P p) { p.groups = 1, p.b.scale_layout = ScaleLayout::kTiled128x4; }), "must be linear");
  EXPECT_TRUE(trial.output.is_unchanged());
}

}  // namespace
}  // namespace blockscale::test
