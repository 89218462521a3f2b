// What plans refuse, and in which words.
#include <cmath>
#include <limits>
#include <thread>

#include "base/limits.h"
#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/trials.h"

namespace blockscale::test {
namespace {

constexpr GemmDesc kGemm{Format::kNvfp4, DType::kBf16, 24, 64, 2, true};
constexpr MoeDesc kMoe{Format::kNvfp4, DType::kBf16, {4, 2, 64, 32, 64}};

template <class Struct, class Field>
Struct with(Struct changed, Field Struct::* field, const std::type_identity_t<Field>& value) {
  changed.*field = value;
  return changed;
}

template <class Field>
void plan_gemm(Field GemmDesc::* field, const std::type_identity_t<Field>& value) {
  GemmPlan(cpu_device(), with(kGemm, field, value));
}

void plan_moe(int64_t MoeShape::* field, int64_t value) {
  MoePlan(cpu_device(), with(kMoe, &MoeDesc::shape, with(kMoe.shape, field, value)));
}

TEST(Planning, RefusesOnePastEachLimit) {
  EXPECT_REFUSED(plan_gemm(&GemmDesc::n, kMaxDimension + 1), "n is 1048577", "1048576");
  EXPECT_REFUSED(plan_gemm(&GemmDesc::k, kMaxDimension + 16), "k is 1048592", "1048576");
  EXPECT_REFUSED(plan_gemm(&GemmDesc::groups, kMaxExperts + 1), "groups is 8193", "8192");
  EXPECT_REFUSED(plan_moe(&MoeShape::experts, kMaxExperts + 1), "experts is 8193", "8192");
  EXPECT_REFUSED(plan_moe(&MoeShape::top_k, kMaxTopK + 1), "top_k is 65", "64");
  EXPECT_REFUSED(plan_moe(&MoeShape::hidden, kMaxDimension + 16), "hidden is 1048592", "1048576");
  EXPECT_REFUSED(plan_moe(&MoeShape::intermediate, kMaxDimension + 16), "intermediate is 1048592", "1048576");
  EXPECT_REFUSED(plan_moe(&MoeShape::shared_intermediate, kMaxSharedExperts * kMaxDimension + 32),
                 "shared_intermediate is 33554464", "33554432");
  const MoePlan plan(cpu_device(), kMoe);
  EXPECT_GT(plan.workspace_bytes(kMaxTokens), 0);
  EXPECT_REFUSED(plan.workspace_bytes(kMaxTokens + 1), "tokens is 16777217", "16777216");
}

TEST(Planning, RefusesWhatMakesNoSense) {
  EXPECT_REFUSED(plan_gemm(&GemmDesc::n, -1), "n is -1");
  EXPECT_REFUSED(plan_gemm(&GemmDesc::k, 0), "k is 0");
  EXPECT_REFUSED(plan_gemm(&GemmDesc::k, 40), "k is 40", "block of 16");
  EXPECT_REFUSED(plan_gemm(&GemmDesc::format, Format{}), "format is 0");
  EXPECT_REFUSED(plan_gemm(&GemmDesc::dtype, DType::kI32), "dtype", "i32");
  EXPECT_REFUSED(plan_moe(&MoeShape::top_k, 0), "top_k is 0");
  EXPECT_REFUSED(plan_moe(&MoeShape::shared_intermediate, 40), "shared_intermediate is 40", "block of 16");
  EXPECT_REFUSED(MoePlan(cpu_device(), with(kMoe, &MoeDesc::activation, {.limit = -1})), "swiglu_limit is -1");
  EXPECT_REFUSED(MoePlan(cpu_device(), with(kMoe, &MoeDesc::activation, {.alpha = NAN})), "swiglu_alpha is nan");
  EXPECT_REFUSED(MoePlan(cpu_device(), with(kMoe, &MoeDesc::activation, {.function = ActivationFunction{77}})),
                 "activation_function is 77");
  EXPECT_REFUSED(
      MoePlan(cpu_device(), with(kMoe, &MoeDesc::activation, {.alpha = 2, .function = ActivationFunction::kGeluTanh})),
      "gelu_tanh has no alpha");
  EXPECT_REFUSED(MoePlan(cpu_device(), kMoe, "cpu_abacus"), "'cpu_abacus'", "cpu_portable");
  EXPECT_REFUSED(MoePlan(nominal_device(kSm90), with(kMoe, &MoeDesc::dtype, DType::kF32)), "no kernel", "f32", "sm_90");
}

// ---- On each device ----

using PlanChecks = KernelTest;

TEST_P(PlanChecks, RefuseUnsoundSources) {
  const SeededGemm gemm(device(), kGemm, Numbers::kExact);
  const auto pack_with = [&](auto field, auto value) {
    std::vector<Linear> linears = gemm.linears;
    linears[1].weight.*field = value;
    gemm.plan.pack(linears);
  };
  EXPECT_REFUSED(pack_with(&ScaledMatrix::format, Format::kMxfp4), "linears[1] is mxfp4", "nvfp4");
  EXPECT_REFUSED(pack_with(&ScaledMatrix::rows, 23), "linears[1] is [23, 64]", "[24, 64]");
  EXPECT_REFUSED(pack_with(&ScaledMatrix::codes, nullptr), "linears[1].codes is null");
  EXPECT_REFUSED(pack_with(&ScaledMatrix::scales, nullptr), "linears[1].scales is null");
  EXPECT_REFUSED(pack_with(&ScaledMatrix::codes_stride_bytes, 31), "linears[1].codes", "31", "32");
  EXPECT_REFUSED(pack_with(&ScaledMatrix::scales_stride_bytes, -4), "linears[1].scales", "-4");
  EXPECT_REFUSED(pack_with(&ScaledMatrix::codes_stride_bytes, int64_t{1} << 62), "linears[1].codes", "64 bits");
  EXPECT_REFUSED(pack_with(&ScaledMatrix::scale_layout, ScaleLayout{2}), "linears[1].scale_layout is 2");
  for (const GlobalScale scale : {GlobalScale{0}, {-1}, {NAN}, {INFINITY}, {0, true}, {1e-42F, true}}) {
    EXPECT_REFUSED(pack_with(&ScaledMatrix::global_scale, scale), "linears[1]", "global scale");
  }
  EXPECT_REFUSED(gemm.plan.pack({gemm.linears.data(), 1}), "1 linears", "needs 2");
  EXPECT_REFUSED(gemm.plan.pack(gemm.linears, gemm.weights.data + 16), "storage", "aligned");
  EXPECT_REFUSED(GemmPlan(device(), with(kGemm, &GemmDesc::has_bias, false)).pack(gemm.linears), "has_bias");
  std::vector<Linear> short_bias = gemm.linears;
  short_bias[0].bias.pop_back();
  EXPECT_REFUSED(gemm.plan.pack(short_bias), "linears[0] has 23 biases", "24");
}

TEST_P(PlanChecks, NameTheExpertAndTheProjection) {
  SeededMoe moe(device(), with(kMoe, &MoeDesc::format, Format::kMxfp4), Numbers::kSparse);
  EXPECT_REFUSED(moe.plan.pack({moe.experts.data(), 4}), "4 experts", "shared");
  moe.experts[4].down = moe.experts[3].down;
  EXPECT_REFUSED(moe.plan.pack(moe.experts), "experts[4].down is [64, 32]", "[64, 64]");
  moe.experts[2].up.weight.global_scale = {2};
  EXPECT_REFUSED(moe.plan.pack(moe.experts), "experts[2].up", "mxfp4 has none");
}

TEST_P(PlanChecks, RefuseUnsoundGemmCallsAndThenStillRun) {
  SeededGemm gemm(device(), kGemm, Numbers::kExact);
  const Values input = gemm.input(5);
  const GemmTrial trial(gemm, input, {2, 3});
  const auto run_with = [&](auto field, auto value) { gemm.plan.run(gemm.weights, with(trial.args(), field, value)); };
  EXPECT_REFUSED(run_with(&GemmArgs::m, -1), "m is -1");
  EXPECT_REFUSED(run_with(&GemmArgs::m, kMaxTokens + 1), "m is 16777217", "16777216");
  EXPECT_REFUSED(run_with(&GemmArgs::input, nullptr), "input is null");
  EXPECT_REFUSED(run_with(&GemmArgs::output, nullptr), "output is null");
  EXPECT_REFUSED(run_with(&GemmArgs::group_sizes, nullptr), "group_sizes is null");
  EXPECT_REFUSED(run_with(&GemmArgs::input_stride, 56), "input", "56", "64");
  EXPECT_REFUSED(run_with(&GemmArgs::output_stride, -24), "output", "-24");
  EXPECT_REFUSED(run_with(&GemmArgs::output_stride, int64_t{1} << 61), "output", "64 bits");
  EXPECT_REFUSED(run_with(&GemmArgs::output, trial.output.data() + 1), "output", "aligned to 2 bytes");
  EXPECT_REFUSED(run_with(&GemmArgs::output, trial.input.data() + 5 * 64 * 2 - 2), "output overlaps input");
  EXPECT_REFUSED(run_with(&GemmArgs::output, gemm.weights.data), "output overlaps the weights");
  trial.enqueue();
  EXPECT_TRUE(same_when_rounded(trial.result(), gemm.expected(input, {2, 3}), kGemm.n, kGemm.dtype));
}

TEST_P(PlanChecks, RefuseUnsoundLayerCalls) {
  SeededMoe moe(device(), kMoe, Numbers::kSparse);
  const MoeTrial trial(moe, moe.batch(5));
  const auto run_with = [&](auto field, auto value) { moe.plan.run(moe.weights, with(trial.args(), field, value)); };
  std::byte* workspace = trial.workspace.data();
  const int64_t needed = trial.workspace.bytes();
  EXPECT_REFUSED(run_with(&MoeArgs::topk_ids, nullptr), "topk_ids is null");
  EXPECT_REFUSED(run_with(&MoeArgs::topk_weights, nullptr), "topk_weights is null");
  EXPECT_REFUSED(run_with(&MoeArgs::ids_dtype, DType::kF32), "ids_dtype", "i32 or i64");
  EXPECT_REFUSED(run_with(&MoeArgs::ids_dtype, DType::kI64), "topk_ids", "aligned to 8 bytes");
  EXPECT_REFUSED(run_with(&MoeArgs::output, trial.input.data()), "output overlaps input");
  EXPECT_REFUSED(run_with(&MoeArgs::output, workspace), "output overlaps workspace");
  EXPECT_REFUSED(run_with(&MoeArgs::topk_ids, workspace), "workspace overlaps topk_ids");
  EXPECT_REFUSED(run_with(&MoeArgs::workspace, Workspace{workspace, 255}), "workspace has 255", "1 rows needs");
  EXPECT_REFUSED(run_with(&MoeArgs::workspace, Workspace{nullptr, needed}), "workspace is null");
  EXPECT_REFUSED(run_with(&MoeArgs::workspace, Workspace{workspace + 128, needed}), "workspace", "256 bytes");
}

TEST_P(PlanChecks, ShareWeightsOnlyBetweenPlansOfOneLayout) {
  const SeededMoe moe(device(), kMoe, Numbers::kSparse);
  const auto run_as = [&](const MoeDesc& desc) { MoePlan(device(), desc).run(moe.weights, {}); };
  EXPECT_NO_THROW(run_as(with(kMoe, &MoeDesc::shape, with(kMoe.shape, &MoeShape::top_k, 3))));
  EXPECT_REFUSED(run_as(with(kMoe, &MoeDesc::shape, with(kMoe.shape, &MoeShape::experts, 5))), "another plan", "4 x");
  EXPECT_REFUSED(run_as(with(kMoe, &MoeDesc::dtype, DType::kF16)), "another plan", "bf16");
  EXPECT_REFUSED(run_as(with(kMoe, &MoeDesc::has_bias, true)), "another plan", "no biases");
  EXPECT_REFUSED(GemmPlan(device(), kGemm).run(moe.weights, {}), "another plan", "moe");
  EXPECT_REFUSED(moe.plan.run({}, {}), "not been packed");
}

TEST_P(PlanChecks, LetThreadsShareAPlan) {
  SeededMoe moe(device(), kMoe, Numbers::kTrained);
  const Batch batch = moe.batch(40);
  std::array<Values, 3> results;
  {
    std::vector<std::jthread> threads;
    for (Values& result : results) threads.emplace_back([&] { result = moe.run(batch); });
  }
  for (const Values& result : results) EXPECT_TRUE(same_values(result, moe.run(batch), kMoe.shape.hidden));
}

INSTANTIATE_TEST_SUITE_P(Devices, PlanChecks, testing::Values(KernelCase{.gpu = false}, KernelCase{.gpu = true}),
                         testing::PrintToStringParamName());

TEST(Operand, TellsColumnsOfOneArrayApart) {
  std::array<float, 40> array{};
  const auto columns = [&](int first, int count) { return Operand("view", &array.at(first), 4, 3, count, 10); };
  EXPECT_NO_THROW(columns(0, 4).check_apart_from({columns(4, 6), columns(14, 6)}));
  EXPECT_NO_THROW(columns(4, 6).check_apart_from({columns(0, 4), columns(10, 4)}));
  EXPECT_REFUSED(columns(0, 5).check_apart_from({columns(4, 6)}), "overlaps");
  EXPECT_REFUSED(columns(0, 4).check_apart_from({columns(4, 7)}), "overlaps");  // It wraps into the next row.
}

// ---- On a GPU alone ----

TEST(GpuPlan, RefusesMisalignedRowsAndMemoryOnTheWrongSide) {
  SKIP_WITHOUT_GPU();
  SeededGemm gemm(cuda_device(0), kGemm, Numbers::kExact);
  EXPECT_REFUSED(gemm.run(gemm.input(5), {2, 3}, {.input = {.offset = 4}}), "input", "aligned to 16 bytes");
  EXPECT_REFUSED(gemm.run(gemm.input(5), {2, 3}, {.input = {.gap = 4}}), "input", "136 bytes apart");

  const Buffer on_host(cpu_device(), gemm.plan.packed_bytes());
  EXPECT_REFUSED(gemm.plan.pack(gemm.linears, on_host.data()), "storage", "GPU 0");
  EXPECT_REFUSED(gemm.plan.run(GemmPlan(cpu_device(), kGemm).pack(gemm.linears), {}), "another plan", "the CPU");
}

TEST(GpuPlan, FallsBackOnlyWhenItMustAndNeverWhenForced) {
  SKIP_WITHOUT_GPU();
  const GemmDesc desc{.format = Format::kMxfp4, .n = 24, .k = 4096, .input_quant = InputQuant::kFp8};
  SeededGemm gemm(cuda_device(0), desc, Numbers::kSparse);
  const Kernel& first_choice = gemm.plan.kernel_for(gemm.weights, 1);
  EXPECT_EQ(&first_choice, select(with(gemm.plan.problem(), &Problem::m, 1), cuda_device(0)).selected);
  if (!cuda_device(0).features.contains(Feature::kWgmma)) GTEST_SKIP() << "this GPU's best packing holds any weights";

  for (int64_t row = 0; row < desc.n; ++row) make_odd(gemm.linears[0].weight, row);
  const PackedWeights exact = gemm.plan.pack(gemm.linears);
  EXPECT_NE(exact.packing, first_choice.packing);
  const GemmPlan forced(cuda_device(0), gemm.desc, first_choice.name);
  EXPECT_REFUSED(forced.pack(gemm.linears), first_choice.name, "cannot hold these weights exactly");
  EXPECT_REFUSED(forced.run(exact, {}), "another plan", exact.packing->name);
}

TEST(GpuPlan, LaunchesAsAThreadsFirstUseOfTheGpu) {
  SKIP_WITHOUT_GPU();
  SeededMoe moe(cuda_device(0), kMoe, Numbers::kTrained);
  const Batch batch = moe.batch(40);
  const MoeTrial trial(moe, batch);
  std::jthread([&] { EXPECT_NO_THROW(trial.enqueue()); }).join();
  EXPECT_TRUE(same_values(trial.output.read("the output"), moe.run(batch), kMoe.shape.hidden));
}

TEST(GpuPlan, RunsOnAGpuThatIsNotCurrent) {
  SKIP_WITHOUT_GPU();
  if (cuda::device_count() < 2) GTEST_SKIP() << "it takes two GPUs";
  SeededMoe moe(cuda_device(1), kMoe, Numbers::kTrained);
  const Batch batch = moe.batch(9);
  EXPECT_TRUE(close_layer(moe.run(batch), moe.expected(batch), kMoe.shape.hidden, kMoe.dtype));
}

}  // namespace
}  // namespace blockscale::test
