// Fitting each kernel's rates, on times that are made up from the cost models under other rates. It needs no GPU.
#include "kernels/calibration.h"

#include <cmath>
#include <cstdlib>
#include <set>

#include "arch/targets.h"
#include "base/random.h"
#include "harness/calibrating.h"
#include "harness/this_build.h"
#include "ops/moe.h"
#include "support/kernel_cases.h"

namespace blockscale::test {
namespace {

class Calibrating : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (!is_built(*gpu_.arch)) GTEST_SKIP() << "this build has no code for sm_" << GetParam();
  }

  // Each kernel's SMs are up to three times as slow or fast as the defaults have it, and its other rates less so.
  double true_us(const Kernel& kernel, const Problem& problem) const {
    Random random(std::hash<std::string_view>{}(kernel.name));
    const auto factor = [&](double most) { return std::pow(most, 2 * random.uniform() - 1); };
    Device real = gpu_;
    real.rates.sm_cycles_per_us *= factor(3);
    real.rates.dram_bytes_per_us *= factor(1.5);
    real.rates.launch_us *= factor(2);
    return kernel.estimate_us(problem, real);
  }

  // It is of NVFP4 with activations as given.
  Calibration fitted() const {
    Calibration calibration;
    for (const std::vector<Problem>& contest : calibration_problems(gpu_)) {
      if (contest.front().format != Format::kNvfp4 || contest.front().input_quant != InputQuant::kAsGiven) continue;
      std::vector<TimedProblem> times;
      for (const Problem& problem : contest) {
        for (const Kernel* kernel : supported_kernels(problem, gpu_))
          times.push_back({problem, kernel, true_us(*kernel, problem)});
      }
      calibration.fit(times, gpu_);
    }
    return calibration;
  }

  // The chosen kernel's time over the best, in the mean over shapes that were not timed.
  double regret(const Device& device) const {
    double log_sum = 0;
    double count = 0;
    for (int64_t m = 1; m < 8192; m *= 3) {
      for (const Problem& problem : {Problem{.m = m, .n = 1536, .k = 7168}, Problem{.m = m, .n = 28672, .k = 4096},
                                     Problem{Op::kMoe, Format::kNvfp4, DType::kBf16, m, 768, 2048, 128, 8},
                                     Problem{Op::kMoe, Format::kNvfp4, DType::kBf16, m, 2880, 2880, 32, 4}}) {
        const auto us_of = [&](const Kernel* kernel) { return true_us(*kernel, problem); };
        const Kernel* const best = std::ranges::min(supported_kernels(problem, device), {}, us_of);
        log_sum += std::log(us_of(select(problem, device).selected) / us_of(best));
        ++count;
      }
    }
    return std::exp(log_sum / count);
  }

  Device with(const Calibration& calibration) const {
    Device device = gpu_;
    device.tuning.calibration = &calibration;
    return device;
  }

  Device gpu_ = nominal_device(*find_arch(GetParam()));
};

TEST_P(Calibrating, MendsTheChoicesOfWrongRates) {
  EXPECT_GT(regret(gpu_), 1.1);
  EXPECT_LT(regret(with(fitted())), 1.03);
}

TEST_P(Calibrating, IsIgnoredByBatchInvariantPlans) {
  const Calibration calibration = fitted();
  const auto choices = [&](const Device& device, bool invariant) {
    const MoePlan plan(device, {.shape = {32, 4, 2880, 2880}, .batch_invariant = invariant});
    const PackedWeights weights{plan.problem(), device.ordinal, &plan.preferred_packing()};
    std::vector<std::string_view> names;
    for (int64_t tokens = 1; tokens <= 8192; tokens *= 2) {
      names.push_back(plan.kernel_for(weights, tokens).name);
      if (all_plans_are_batch_invariant()) names.push_back(select(plan.problem_at(tokens), device).selected->name);
    }
    return names;
  };
  EXPECT_NE(choices(with(calibration), false), choices(gpu_, false));
  EXPECT_EQ(choices(with(calibration), true), choices(gpu_, true));
  setenv("BLOCKSCALE_BATCH_INVARIANT", "1", 1);
  EXPECT_EQ(choices(with(calibration), false), choices(gpu_, false));
  unsetenv("BLOCKSCALE_BATCH_INVARIANT");
}

TEST_P(Calibrating, HoldsForFp16AndForGroupsButNotForWhatWasNotTimed) {
  const Calibration calibration = fitted();
  const auto has_rates = [&](const Problem& problem) {
    return calibration.rates_of(*select(problem, gpu_).selected, problem) != nullptr;
  };
  EXPECT_TRUE(has_rates({.dtype = DType::kF16, .m = 9, .n = 512, .k = 512}));
  EXPECT_TRUE(has_rates({.op = Op::kGroupedGemm, .m = 9, .n = 512, .k = 512, .groups = 4}));
  EXPECT_FALSE(has_rates({.format = Format::kMxfp4, .m = 9, .n = 512, .k = 512}));
  EXPECT_FALSE(has_rates({.m = 9, .n = 512, .k = 512, .input_quant = InputQuant::kInt8}));
  EXPECT_TRUE(has_rates({.m = 9, .n = 512, .k = 512, .input_quant = InputQuant::kFp8}));
}

TEST_P(Calibrating, NeverChangesALayout) {
  const Problem problem{.m = 16, .n = 768, .k = 2048, .input_quant = InputQuant::kNvfp4};
  const Packing* const layout = select(problem, gpu_).selected->packing;
  std::vector<TimedProblem> times;
  for (const Kernel* kernel : supported_kernels(problem, gpu_)) {
    if (kernel->packing == layout) times.push_back({problem, kernel, 30 * kernel->estimate_us(problem, gpu_)});
  }
  Calibration calibration;
  calibration.fit(times, gpu_);
  EXPECT_EQ(select(problem, with(calibration)).selected->packing, layout);
}

TEST_P(Calibrating, ComesBackWholeOrNotAtAll) {
  const Json rows = fitted().to_json();
  const std::optional<Calibration> again = Calibration::from_json(Json::parse(rows.dump(), "rates"), gpu_);
  ASSERT_TRUE(again.has_value());
  EXPECT_EQ(again.value_or(Calibration{}).to_json(), rows);
  for (const auto& [key, value] : Json::Object{{"launch_us", 0},
                                               {"launch_us", -3.0},
                                               {"sm_cycles_per_us", 1e30},
                                               {"dram_bytes_per_us", NAN},
                                               {"dram_bytes_per_us", "fast"},
                                               {"format", "fp3"},
                                               {"kernel", nullptr}}) {
    Json::Array damaged = *rows.array();
    damaged.back().set(key, value);
    EXPECT_FALSE(Calibration::from_json(damaged, gpu_).has_value()) << key;
  }
}

TEST_P(Calibrating, TimesEveryKernelThatCompetes) {
  std::set<std::string_view> timed;
  for (const std::vector<Problem>& contest : calibration_problems(gpu_)) {
    for (const Kernel* kernel : supported_kernels(contest.front(), gpu_)) timed.insert(kernel->name);
  }
  for (const KernelFile& file : kernel_files()) {
    if (!has_target(file.built_targets, gpu_.arch->target)) continue;
    for (const Kernel& kernel : file.kernels()) {
      const bool competes =
          (kernel.gemm != nullptr || kernel.moe != nullptr) && kernel.needs.dtypes.contains(DType::kBf16);
      EXPECT_EQ(timed.contains(kernel.name), competes) << kernel.name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Architectures, Calibrating, testing::Values(86, 100, 120), testing::PrintToStringParamName());

}  // namespace
}  // namespace blockscale::test
