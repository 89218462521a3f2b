// Selection, on a table of made-up kernels and then on the real one. Nothing here needs a GPU.
#include "kernels/registry.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <set>

#include "arch/targets.h"
#include "base/limits.h"
#include "harness/known_answers.h"
#include "harness/this_build.h"
#include "ops/gemm.h"
#include "ops/moe.h"
#include "support/kernel_cases.h"

namespace blockscale::test {
namespace {

template <int kFixedUs, int kUsPerRow>
constexpr Kernel made_up(std::string_view name, Needs needs = {{Format::kMxfp4}, {DType::kBf16}}) {
  return {.name = name,
          .needs = needs,
          .refuse = [](const Problem& problem, const Device&) { return problem.k == 96 ? "K may not be 96" : nullptr; },
          .estimate_us = [](const Problem& problem,
                            const Device&) { return static_cast<double>(kFixedUs + kUsPerRow * problem.m); },
          .gemm = [](const Problem&, const Device&, const GemmCall&) { return 0; }};
}

std::span<const Kernel> portable_kernels() {
  static constexpr std::array kKernels{
      made_up<1, 10>("narrow"), made_up<100, 1>("wide"), made_up<100, 1>("wide_twin"),
      made_up<900, 9>("roomy", {{Format::kMxfp4}, {DType::kBf16}, {}, 131072}),
      made_up<900, 9>("fancy", {{Format::kMxfp4}, {DType::kBf16}, {Feature::kMmaSync, Feature::kWgmma}})};
  return kKernels;
}

constexpr std::array kFiles{KernelFile{"sm80/gemm.cu", "80 90a 120f", "80 90a", portable_kernels},
                            KernelFile{"sm100/gemm.cu", "100f 110f", "", nullptr}};

constexpr Problem kProblem{.format = Format::kMxfp4, .m = 1, .n = 64, .k = 64};

Device gpu(int sm) { return nominal_device(*find_arch(sm)); }

std::string reason(std::string_view name, const Problem& problem, const Device& device) {
  for (const Verdict& verdict : select(problem, device, kFiles).verdicts) {
    if (verdict.name == name) return verdict.reason;
  }
  return "no verdict";
}

TEST(Select, TakesTheLowestEstimateAndThenTheEarlierRow) {
  Problem problem = kProblem;
  EXPECT_EQ(select(problem, gpu(90), kFiles).selected->name, "narrow");
  problem.m = 12;
  const Selection selection = select(problem, gpu(90), kFiles);
  EXPECT_EQ(selection.selected->name, "wide");
  EXPECT_EQ(selection.verdicts.at(0).estimate.us, 121);
}

TEST(Select, GivesReasonsWithNumbers) {
  EXPECT_EQ(reason("roomy", kProblem, gpu(80)), "");
  EXPECT_EQ(reason("roomy", kProblem, gpu(86)), "needs 131072 bytes of shared memory; sm_86 has 101376");
  EXPECT_EQ(reason("fancy", kProblem, gpu(80)), "needs wgmma, which a typical sm_80 GPU lacks");
  EXPECT_EQ(reason("wide", kProblem, gpu(100)), "written for target 80 90a 120f; a typical sm_100 GPU needs 100f");
  EXPECT_EQ(reason("wide", {.format = Format::kNvfp4}, gpu(90)), "takes mxfp4, not nvfp4");
  EXPECT_EQ(reason("wide", {.format = Format::kMxfp4, .dtype = DType::kF32}, gpu(90)), "takes bf16, not f32");
  EXPECT_EQ(reason("wide", {.format = Format::kMxfp4, .k = 96}, gpu(90)), "K may not be 96");
  EXPECT_EQ(reason("wide", {.format = Format::kMxfp4, .input_quant = InputQuant::kInt8}, gpu(90)),
            "takes as-given activations, not int8");
  EXPECT_EQ(reason("wide", {.op = Op::kMoe}, gpu(90)), "no verdict");
}

TEST(Select, LetsAKernelRefuseAnExpertsArithmetic) {
  const Problem layer{.op = Op::kMoe, .m = 1, .n = 64, .k = 64, .top_k = 1};
  const auto without_functions = [] {
    static constexpr Kernel kKernel{
        .name = "bare", .needs = kAnyFloat, .moe = [](const Problem&, const Device&, const MoeCall&) { return 0; }};
    return std::span<const Kernel>(&kKernel, 1);
  };
  const std::array files{KernelFile{"cpu/bare.cpp", "cpu", "cpu", without_functions}};
  EXPECT_REFUSED(supported_kernels(layer, cpu_device(), {}, files), "not silu");
}

TEST(Select, SaysWhatTheBuildLacks) {
  EXPECT_EQ(select(kProblem, gpu(120), kFiles).selected, nullptr);
  EXPECT_REFUSED(supported_kernels(kProblem, gpu(120), {}, kFiles), "sm_120", "built for 80 90a",
                 "-DBLOCKSCALE_TARGETS=120f");
  EXPECT_REFUSED(supported_kernels(kProblem, gpu(110), {}, kFiles),
                 "GPU. sm100/gemm.cu: ", "-DBLOCKSCALE_TARGETS=110f");
}

TEST(Select, HoldsAForcedKernelToTheSameChecks) {
  const std::vector forced = supported_kernels(kProblem, gpu(80), "roomy", kFiles);
  ASSERT_EQ(forced.size(), 1);
  EXPECT_EQ(forced[0]->name, "roomy");
  EXPECT_REFUSED(supported_kernels(kProblem, gpu(86), "roomy", kFiles), "'roomy'", "131072", "101376");
  EXPECT_REFUSED(supported_kernels(kProblem, gpu(86), "rooomy", kFiles), "'rooomy'", "narrow, wide, wide_twin");
}

TEST(Select, RanksByTierBeforeTime) {
  const auto pick = [](Tier tier, const Device& device) {
    Kernel quick = made_up<1, 0>("quick");
    quick.tier = tier;
    const Kernel slow = made_up<9, 0>("slow");
    return fastest(std::array<const Kernel*, 2>{&quick, &slow}, kProblem, device).name;
  };
  EXPECT_EQ(pick(Tier::kLastResort, gpu(100)), "slow");
  EXPECT_EQ(pick(Tier::kPortable, gpu(90)), "slow");
  EXPECT_EQ(pick(Tier::kPortable, gpu(100)), "quick");
}

// ---- The real table ----

TEST(Registry, HasSoundEntries) {
  std::set<std::string_view> names;
  for (const KernelFile& file : kernel_files()) {
    if (file.kernels == nullptr) continue;
    const std::string backend = std::string(file.path.substr(0, file.path.find('/'))) + "_";
    for (const Kernel& kernel : file.kernels()) {
      SCOPED_TRACE(kernel.name);
      EXPECT_TRUE(names.insert(kernel.name).second);
      EXPECT_TRUE(kernel.name.starts_with(backend));
      EXPECT_EQ(std::string(kernel.name), kernel.name.data());  // The C API hands it out as a C string.
      EXPECT_EQ(kernel.packing != nullptr,
                kernel.gemm != nullptr || kernel.moe != nullptr || kernel.gemm_backward != nullptr);
      EXPECT_LE(kernel.needs.alignment_bytes, 16);  // What blockscale.h promises.
    }
  }
}

// The CPU, and each architecture that this build has code for.
std::vector<Device> built_devices() {
  std::vector<Device> devices{cpu_device()};
  for (const Arch& arch : kArchs) {
    if (is_built(arch)) devices.push_back(nominal_device(arch));
  }
  // Jetson Orin, and a later GPU.
  for (const int sm : {87, 130}) {
    if (is_built(*serving_arch(sm))) devices.push_back(nominal_device(*serving_arch(sm)));
  }
  return devices;
}

TEST(Registry, RunsEveryOperationInEveryFormatOnEveryArchitectureBuilt) {
  for (const Device& device : built_devices()) {
    for (const Op op : {Op::kGemm, Op::kGroupedGemm, Op::kMoe, Op::kRoute, Op::kQuantize, Op::kDequantize, Op::kMatmul,
                        Op::kNorm, Op::kPlainNorm, Op::kNormBackward}) {
      for (const KernelCase& planned : planned_cases()) {
        if (planned.gpu == device.is_cpu()) continue;
        const Problem problem{op, planned.format, planned.dtype, 5, 96, 160, op == Op::kGemm ? 1 : 4, 2};
        EXPECT_NO_THROW(supported_kernels(problem, device)) << device.name << ": " << name_of(op) << ", " << planned;
      }
    }
  }
}

TEST(Registry, HasABackwardPassThroughEveryPackingOfAGpu) {
  for (const Device& device : built_devices()) {
    for (const KernelCase& one : on_gpu(forced_cases(Op::kMoe))) {
      if (device.is_cpu()) break;
      Problem problem{.op = Op::kMoe,
                      .format = one.format,
                      .dtype = one.dtype,
                      .m = 1,
                      .n = 64,
                      .k = 64,
                      .top_k = 1,
                      .input_quant = one.input_quant};
      for (const Verdict& forward : select(problem, device).verdicts) {
        if (forward.name != one.kernel || !forward.supported()) continue;
        problem.op = Op::kMoeBackward;
        EXPECT_GT(std::ranges::count(supported_kernels(problem, device), forward.kernel->packing, &Kernel::packing), 0)
            << device.name << ": " << one;
      }
    }
  }
}

TEST(Registry, FoldsOnlyWhereAMatmulAllowsIt) {
  for (const Device& device : built_devices()) {
    Problem problem{
        .op = Op::kMatmul, .format = Format::kMxfp8E4m3, .m = 1, .n = 1, .k = 32, .a_formats = {Format::kMxfp8E5m2}};
    const auto folds = [&] { return select(problem, device).selected->name.starts_with("sm90_folded"); };
    EXPECT_FALSE(folds()) << device.name;
    problem.may_fold = true;
    EXPECT_EQ(folds(), device.features.contains(Feature::kWgmma)) << device.name;
    problem.split = Split::kSums;
    EXPECT_NE(select(problem, device).selected, nullptr) << device.name;
  }
}

template <class AnyPlan>
void expect_to_run_what_is_selected(const AnyPlan& plan) {
  const Device& device = plan.device();
  Problem problem = plan.problem();
  const PackedWeights weights{problem, device.ordinal, &plan.preferred_packing()};
  for (problem.m = 1; problem.m <= 16384; problem.m += 1 + problem.m) {
    ASSERT_EQ(select(problem, device).selected->name, plan.kernel_for(weights, problem.m).name)
        << name_of(problem.op) << " of " << problem.m << " x " << problem.n << " x " << problem.k << ", "
        << name_of(problem.format) << " with " << name_of(problem.input_quant) << " on " << device.name;
  }
}

// `explain` prints what `select` gives.
TEST(Registry, SelectsWhatPlansRun) {
  for (const char* invariant : {"0", "1"}) {
    setenv("BLOCKSCALE_BATCH_INVARIANT", invariant, 1);
    for (const Device& device : built_devices()) {
      for (const Format format : kWeightFormats) {
        for (const InputQuant quant : kInputQuants) {
          const Problem kind{.format = format, .m = 1, .n = 32, .k = 32, .input_quant = quant};
          if (!suits(quant, format) || select(kind, device).selected == nullptr) continue;
          for (const auto& [n, k] : {std::pair{256, 7168}, {2880, 2880}}) {
            expect_to_run_what_is_selected(GemmPlan(device, {.format = format, .n = n, .k = k, .input_quant = quant}));
            expect_to_run_what_is_selected(
                GemmPlan(device, {.format = format, .n = n, .k = k, .groups = 8, .input_quant = quant}));
            expect_to_run_what_is_selected(
                MoePlan(device, {.format = format, .shape = {128, 4, k, n}, .input_quant = quant}));
          }
        }
      }
    }
  }
  unsetenv("BLOCKSCALE_BATCH_INVARIANT");
}

// A kernel without an estimate would be ranked before every kernel of its tier that has one.
TEST(Registry, GivesAllOrNoneOfATiersKernelsAnEstimate) {
  for (const Device& device : built_devices()) {
    for (const Op op : {Op::kGemm, Op::kGroupedGemm, Op::kMoe, Op::kMatmul, Op::kNorm}) {
      std::map<Tier, bool> has_estimates;
      for (const Verdict& verdict : select({op, Format::kMxfp4, DType::kBf16, 5, 96, 160, 1, 1}, device).verdicts) {
        if (!verdict.supported()) continue;
        const auto& [tier, us] = verdict.estimate;
        EXPECT_EQ(has_estimates.try_emplace(tier, us.has_value()).first->second, us.has_value()) << verdict.name;
        EXPECT_TRUE(!us || (std::isfinite(*us) && *us > 0)) << verdict.name;
      }
    }
  }
}

// Hopper's kernels stand in for those of a new GPU: one serves only layers, and one only dense products.
TEST(Registry, GivesEveryKernelAFirstUseTestThatItAccepts) {
  for (const Device& device : built_devices()) {
    for (const KernelFile& file : kernel_files()) {
      if (device.is_cpu() || file.built_targets.find(device.arch->target) == std::string_view::npos) continue;
      for (const Kernel& kernel : file.kernels()) {
        if (!kernel.needs.first_use_test && kernel.gemm == nullptr && kernel.moe == nullptr) continue;
        const std::vector<Case> cases = first_use_cases(kernel, device);
        EXPECT_EQ(std::ranges::count(cases, Operation::kMoe, &Case::operation) > 0, kernel.moe != nullptr)
            << kernel.name;
        for (const Case& point : cases)
          EXPECT_NO_THROW(supported_kernels(point.problem, device, kernel.name)) << kernel.name;
      }
    }
  }
}

// The interpreter's count of instructions cannot tell whether a ring has wrapped, or which form a tensor map had.
TEST(Registry, TestsBlackwellsKernelsOnALayerAsLargeAsPrefills) {
  constexpr int64_t kDeepestRing = 13;  // Of the kernels with 128 slots. Narrower tiles make more tasks.
  for (const Device& device : built_devices()) {
    for (const Kernel* kernel : first_use_kernels(device)) {
      if (kernel->moe == nullptr) continue;
      const auto is_large = [&](const Case& point) {
        const Problem& layer = point.problem;
        if (layer.op != Op::kMoe) return false;
        const int64_t stages = layer.m * layer.top_k / 128 * (layer.gate_up_shape().rows / 128) * (layer.k / 128);
        return stages > 2 * kDeepestRing * device.cores && layer.m * layer.k / 2 >= 128 << 10;
      };
      EXPECT_TRUE(std::ranges::any_of(first_use_cases(*kernel, device), is_large)) << kernel->name;
    }
  }
}

TEST(Registry, PrefersHoppersOwnKernelsForFp4) {
  const Device hopper = gpu(90);
  if (select({.op = Op::kRoute}, hopper).selected == nullptr) GTEST_SKIP() << "this build has no sm_90a code";
  for (const Format format : {Format::kNvfp4, Format::kMxfp4}) {
    for (const int64_t tokens : {1, 64, 8192}) {
      const Problem layer{Op::kMoe, format, DType::kBf16, tokens, 2880, 2880, 128, 4};
      EXPECT_TRUE(select(layer, hopper).selected->name.starts_with("sm90_"));
    }
  }
}

TEST(Registry, KeepsLongSumsOffTheFp8TensorCores) {
  const Device hopper = gpu(90);
  if (select({.op = Op::kRoute}, hopper).selected == nullptr) GTEST_SKIP() << "this build has no sm_90a code";
  for (const int64_t width : {16384, 16416}) {
    const Problem layer{Op::kMoe, Format::kMxfp4, DType::kBf16, 4096, width, 4096, 8, 2, 0, false, InputQuant::kFp8};
    EXPECT_EQ(select(layer, hopper).selected->name,
              width == 16384 ? "sm90_mxfp4_fp8_bf16_t160" : "sm90_mxfp4_bf16_t160");
  }
}

// One packing serves every batch size, so a 16-bit kernel that won a few rows could take the largest batches along.
TEST(Registry, KeepsANarrowFp8ProductOnTheFp8TensorCores) {
  const Device hopper = gpu(90);
  if (select({.op = Op::kRoute}, hopper).selected == nullptr) GTEST_SKIP() << "this build has no sm_90a code";
  for (const Format format : {Format::kMxfp4, Format::kNvfp4}) {
    for (const auto& [n, k] : {std::pair{1024, 4096}, {64, 512}, {256, 16384}, {57344, 8192}}) {
      const Problem product{.format = format, .m = 1, .n = n, .k = k, .input_quant = InputQuant::kFp8};
      EXPECT_TRUE(select(product, hopper).selected->name.starts_with(fmt::format("sm90_{}_fp8_", name_of(format))))
          << n << " x " << k;
    }
  }
}

TEST(Registry, KeepsABatchInvariantPlanToOneOrderOfSums) {
  const auto orders = [](const Device& device, bool invariant) {
    const MoePlan plan(device, {.format = Format::kMxfp4, .shape = {32, 4, 2880, 2880}, .batch_invariant = invariant});
    Problem problem = plan.problem();
    problem.m = 64;
    const PackedWeights weights{problem, device.ordinal, select(problem, device).selected->packing};
    std::set<std::string_view> found;
    for (int64_t tokens = 1; tokens <= 8192; tokens *= 2) {
      const Kernel& kernel = plan.kernel_for(weights, tokens);
      EXPECT_FALSE(invariant && kernel.bits_depend_on_batch) << kernel.name;
      found.insert(kernel.sum_order.empty() ? kernel.name : kernel.sum_order);
    }
    return found.size();
  };
  for (const Device& device : built_devices()) {
    EXPECT_EQ(orders(device, true), 1) << device.name;
    if (!device.features.contains(Feature::kWgmma)) continue;
    EXPECT_GT(orders(device, false), 1);
    const auto force_few = [&](bool invariant) {
      return MoePlan(device, {.format = Format::kMxfp4, .shape = {4, 2, 64, 64}, .batch_invariant = invariant},
                     "sm90_mxfp4_bf16_few");
    };
    EXPECT_REFUSED(force_few(true), "not batch-invariant");
    Problem one_token = force_few(false).problem();
    one_token.m = 1;
    setenv("BLOCKSCALE_BATCH_INVARIANT", "1", 1);
    EXPECT_EQ(orders(device, false), 1);
    EXPECT_REFUSED(force_few(false), "not batch-invariant", "BLOCKSCALE_BATCH_INVARIANT");
    // The commands try every kernel that selection lists.
    for (const Verdict& verdict : select(one_token, device).verdicts)
      EXPECT_FALSE(verdict.supported() && verdict.kernel->bits_depend_on_batch) << verdict.name;
    unsetenv("BLOCKSCALE_BATCH_INVARIANT");
  }
}

void expect_growing_workspace(Problem problem, const Device& device) {
  std::map<std::string_view, int64_t> last_bytes;
  for (problem.m = 1; problem.m <= kMaxTokens; problem.m += problem.m < 1100 ? 1 : problem.m / 3) {
    if (problem.m > kMaxTokens / 4 * 3) problem.m = kMaxTokens;
    for (const Kernel* kernel : supported_kernels(problem, device)) {
      const int64_t bytes = kernel->workspace_bytes != nullptr ? kernel->workspace_bytes(problem, device) : 0;
      const double us = estimate_of(*kernel, problem, device).us.value_or(1);
      ASSERT_TRUE(bytes >= last_bytes[kernel->name] && us > 0)
          << kernel->name << " on " << device.name << ", " << name_of(problem.op) << " with m = " << problem.m
          << ", n = " << problem.n << ": " << bytes << " bytes after " << last_bytes[kernel->name] << ", " << us
          << " us";
      last_bytes[kernel->name] = bytes;
    }
  }
}

int64_t workspace_bound(const MoeShape& shape, int64_t tokens) {
  return 2 * tokens * shape.top_k * (shape.hidden + shape.intermediate) + (32 << 20);
}

constexpr std::array<MoeShape, 3> kLayers{{{128, 4, 2880, 2880}, {256, 8, 7168, 256}, {8, 2, 4096, 14336}}};

TEST(Registry, KeepsAGpusWorkspaceWithinTheSlotsValues) {
  for (const Device& device : built_devices()) {
    if (device.is_cpu()) continue;
    for (const MoeShape& shape : kLayers) {
      for (const InputQuant input_quant : kInputQuants) {
        const bool nvfp4 = format_of(input_quant) == Format::kNvfp4 || input_quant == InputQuant::kInt8;
        const Format format = nvfp4 ? Format::kNvfp4 : Format::kMxfp4;
        const MoePlan plan(device, {.format = format, .shape = shape, .input_quant = input_quant});
        for (const int64_t tokens : {1, 4, 16, 1000, 65536, 1 << 24}) {
          EXPECT_LE(plan.workspace_bytes(tokens), workspace_bound(shape, tokens))
              << tokens << " x " << shape.hidden << " as " << name_of(input_quant) << " on " << device.name;
          EXPECT_LE(plan.unchunked_workspace_bytes(tokens), 2 * plan.workspace_bytes(tokens));
        }
      }
    }
  }
}

TEST(Registry, NeedsNoChunksForOrdinaryBatchesOfUnquantizedActivations) {
  for (const Device& device : built_devices()) {
    for (const MoeShape& shape : kLayers) {
      const MoePlan plan(device, {.format = Format::kMxfp4, .shape = shape});
      for (const int64_t tokens : {1, 4, 16, 1000, 65536})
        EXPECT_EQ(plan.workspace_bytes(tokens), plan.unchunked_workspace_bytes(tokens)) << tokens << " " << device.name;
    }
  }
}

// Hopper's few-token kernel fits any batch in a small workspace, and takes some fifty times as long over a large one.
TEST(Registry, CutsALongBatchRatherThanTakeASlowFrugalKernel) {
  for (const Device& device : built_devices()) {
    if (device.is_cpu()) continue;
    for (const MoeShape& shape : kLayers) {
      const MoePlan plan(device, {.format = Format::kMxfp4, .shape = shape});
      Problem problem = plan.problem();
      problem.m = 4096;
      const PackedWeights weights{problem, device.ordinal, select(problem, device).selected->packing};
      const auto estimate = [&](const Kernel& kernel, int64_t tokens) {
        problem.m = tokens;
        return estimate_of(kernel, problem, device).us.value();
      };
      for (const int64_t tokens : {4096, 8191, 1 << 24}) {
        SCOPED_TRACE(fmt::format("{} x {} on {}", tokens, shape.hidden, device.name));
        const Kernel& quickest = plan.kernel_for(weights, tokens);
        const Chunks whole = plan.chunks_within(weights, tokens, plan.unchunked_workspace_bytes(tokens));
        EXPECT_EQ(whole.kernel, &quickest);
        EXPECT_EQ(whole.tokens, tokens);

        const int64_t bytes = plan.workspace_bytes(tokens) / 3;
        const auto [kernel, each] = plan.chunks_within(weights, tokens, bytes);
        const int64_t count = ceil_div(tokens, each);
        EXPECT_LT(count * estimate(*kernel, each), 4 * estimate(quickest, tokens)) << kernel->name;
        problem.m = each;
        EXPECT_LE(kernel->workspace_bytes(problem, device), bytes);
        EXPECT_GT(count, 1);
      }
    }
  }
}

// On Hopper a portable kernel is ranked by its tier.
TEST(Registry, CutsABatchIntoFewChunksOnAPortableKernel) {
  constexpr int64_t kTokens = 4096;
  constexpr std::string_view kName = "sm80_mxfp4_bf16_t64";
  for (const Device& device : built_devices()) {
    if (device.is_cpu()) continue;
    const MoePlan plan(device, {.format = Format::kMxfp4, .shape = kLayers[0]}, kName);
    Problem problem = plan.problem();
    problem.m = kTokens;
    const PackedWeights weights{problem, device.ordinal, supported_kernels(problem, device, kName).front()->packing};
    EXPECT_EQ(plan.chunks_within(weights, kTokens, plan.workspace_bytes(kTokens / 4)).tokens, kTokens / 4)
        << device.name;
  }
}

// The portable kernels' partial sums need a workspace, but Hopper never chooses those.
TEST(Registry, AsksNoWorkspaceForADenseGemmOfFewRowsOnHopper) {
  const Device hopper = gpu(90);
  if (select({.op = Op::kRoute}, hopper).selected == nullptr) GTEST_SKIP() << "this build has no sm_90a code";
  EXPECT_EQ(GemmPlan(hopper, {.n = 4096, .k = 4096}).workspace_bytes(64), 0);
  EXPECT_GT(GemmPlan(hopper, {.n = 4096, .k = 4096}, "sm80_nvfp4_bf16_t64_split").workspace_bytes(64), 0);
  EXPECT_LE(GemmPlan(hopper, {.n = 4096, .k = 4096}).workspace_bytes(kMaxTokens), 19 << 20);
}

TEST(Registry, AsksForOneTokensWorkspaceEvenPastTheBound) {
  constexpr MoeShape kWidest{kMaxTopK, kMaxTopK, 32, kMaxDimension};
  for (const Device& device : built_devices()) {
    if (device.is_cpu()) continue;
    const MoePlan plan(device, {.shape = kWidest, .input_quant = InputQuant::kNvfp4});
    ASSERT_GT(plan.unchunked_workspace_bytes(1), workspace_bound(kWidest, 1)) << device.name;
    EXPECT_EQ(plan.workspace_bytes(1), plan.unchunked_workspace_bytes(1));
    EXPECT_GE(plan.workspace_bytes(2), plan.workspace_bytes(1));
  }
}

// Callers size one workspace for their largest batch.
TEST(Registry, NeverNeedsLessWorkspaceForMoreRows) {
  constexpr int64_t kMost = kMaxDimension;
  for (const Device& device : built_devices()) {
    for (const Format format : {Format::kNvfp4, Format::kMxfp4}) {
      const DType bf16 = DType::kBf16;
      for (const Problem& problem :
           {Problem{Op::kGemm, format, bf16, 0, 1, 32}, Problem{Op::kGemm, format, bf16, 0, 4096, 8192},
            Problem{Op::kGroupedGemm, format, bf16, 0, kMost, kMost, kMaxExperts},
            Problem{Op::kMoe, format, bf16, 0, 32, 32, 1, 1}, Problem{Op::kMoe, format, bf16, 0, 2880, 2880, 128, 4},
            Problem{Op::kMoe, format, bf16, 0, kMost, kMost, kMaxExperts, kMaxTopK, kMaxSharedExperts}}) {
        expect_growing_workspace(problem, device);
      }
    }
  }
}

}  // namespace
}  // namespace blockscale::test
