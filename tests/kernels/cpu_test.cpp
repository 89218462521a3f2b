// What the CPU back end promises beyond the tests that every kernel passes.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "base/cpu_quota.h"
#include "base/parallel.h"
#include "kernels/cpu/activation.h"
#include "kernels/cpu/layout.h"
#include "support/compare.h"
#include "support/flush_to_zero.h"
#include "support/kernel_cases.h"
#include "support/trials.h"

namespace blockscale::test {
namespace {

// F32 shows every bit of a sum, so a kernel gets another type only if it does not take that one.
std::vector<KernelCase> cpu_cases() {
  std::vector<KernelCase> cases = forced_cases(Op::kGemm);
  std::erase_if(cases, [](const KernelCase& one) {
    return one.gpu || (one.dtype != DType::kF32 && one.kernel != "cpu_avx512_bf16");
  });
  return cases;
}

class CpuKernel : public KernelTest {
 protected:
  static SeededMoe make_layer(const Device& on) {
    return {
        on, {format(), dtype(), {3, 2, 160, 96, 96}, {}, true, input_quant()}, Numbers::kTrained, GetParam().kernel};
  }
};

TEST_P(CpuKernel, GivesATokenTheSameBitsInAnyBatch) {
  SeededMoe moe = make_layer(device());
  const Batch pattern = moe.batch(3);
  const Values want = moe.run(pattern);
  for (const int64_t tokens : {1, 2, 3, 4, 5, 6, 7, 12, 13, 25, 40, 96, 97, 200}) {
    const int64_t hidden = moe.desc.shape.hidden;
    EXPECT_TRUE(same_values(moe.run(moe.resized(pattern, tokens)), repeated(want, tokens * hidden), hidden)) << tokens;
  }
}

TEST_P(CpuKernel, GivesTheSameBitsOnAnyNumberOfThreads) {
  const auto run_on = [](int threads) {
    const ThreadScope scope(threads);
    SeededMoe moe = make_layer(cpu_device());
    return moe.run(moe.batch(40));
  };
  const Values want = run_on(1);
  for (const int threads : {2, 7}) EXPECT_TRUE(same_values(run_on(threads), want, 160)) << threads;
}

// One row is multiplied as it streams in, and thirty from decoded weights. 6 * 2^127 is no float, but must not
// overflow. 8 bits hold these inputs exactly.
TEST_P(CpuKernel, DecodesEveryCodeUnderEveryScaleEvenIfTheCallerFlushesToZero) {
  if (has_float_scales(format())) GTEST_SKIP() << "its scales are no bytes; see FloatScales.DecodeEveryCode";
  WeightStore store;
  const int64_t n = every_code(store, format(), 0, false).weight.rows;
  const ThreadScope only_this_thread(1);
  SeededGemm gemm(cpu_device(), {format(), dtype(), n, block(), 0, false, input_quant()}, Numbers::kExact,
                  GetParam().kernel);
  for (uint32_t byte = 0; byte < 256; ++byte) {
    gemm.linears = {every_code(store, format(), byte, false)};
    gemm.weights = gemm.plan.pack(gemm.linears);
    for (const int64_t rows : {1, 30}) {
      const Values input(rows * block(), (input_quant() == InputQuant::kInt8 ? 127 : 1) * (byte < 128 ? 1 : 0x1p-40));
      const GemmTrial trial(gemm, input);
      {
        const FlushToZero flushing;
        trial.enqueue();
        ASSERT_TRUE(FlushToZero::is_on());
      }
      ASSERT_TRUE(same_when_rounded(trial.result(), gemm.expected(input), n, dtype())) << "scale byte " << byte;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, CpuKernel, testing::ValuesIn(cpu_cases()), testing::PrintToStringParamName());

Values run_layer(std::string_view kernel, InputQuant input_quant = {}) {
  SeededMoe moe(cpu_device(), {Format::kNvfp4, DType::kF32, {3, 2, 160, 96}, {}, true, input_quant}, Numbers::kTrained,
                kernel);
  return moe.run(moe.batch(20));
}

TEST(CpuVectorKernels, AgreeBitForBit) {
  if (!cpu_device().features.contains(Feature::kAvx512)) GTEST_SKIP() << "this CPU lacks AVX-512";
  EXPECT_TRUE(same_values(run_layer("cpu_avx2"), run_layer("cpu_avx512"), 160));
}

TEST(CpuVectorKernels, AgreeBitForBitOn8BitActivations) {
  if (!cpu_device().features.contains(Feature::kAvx512Vnni)) GTEST_SKIP() << "this CPU lacks AVX-512 VNNI";
  EXPECT_TRUE(
      same_values(run_layer("cpu_avx2_int8", InputQuant::kInt8), run_layer("cpu_avx512_int8", InputQuant::kInt8), 160));
}

// As PyTorch does for set_num_threads, perhaps long after the plan was made.
TEST(CpuThreads, FollowOpenMpAtEachCall) {
  const auto threads_alive = [] { return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}); };
  const int before = omp_get_max_threads();
  omp_set_num_threads(1);
  SeededMoe moe(cpu_device(), {Format::kMxfp4, DType::kF32, {3, 2, 160, 96}}, Numbers::kTrained);
  EXPECT_EQ(thread_count(), 1);
  omp_set_num_threads(static_cast<int>(threads_alive()) + 2);
  moe.run(moe.batch(1));
  EXPECT_GE(threads_alive(), thread_count());
  EXPECT_GE(thread_count(), std::min(3, cpu_quota().value_or(3)));
  omp_set_num_threads(before);
}

TEST(CpuBatches, ALayerStopsGrowingItsWorkspaceAndRunsInParts) {
  constexpr int64_t kHidden = 4096;
  constexpr int64_t kTokens = 300;
  SeededMoe moe(cpu_device(), {Format::kNvfp4, DType::kF32, {2, 64, kHidden, 16}, {}, true}, Numbers::kTrained);
  ASSERT_EQ(moe.plan.workspace_bytes(kTokens - 1), moe.plan.workspace_bytes(1 << 20));
  const Batch pattern = moe.batch(7);
  EXPECT_TRUE(close_layer(moe.run(moe.resized(pattern, kTokens)), repeated(moe.expected(pattern), kTokens * kHidden),
                          kHidden, DType::kF32));
}

TEST(CpuBatches, GroupsMayStraddleThePartsOfALongGemm) {
  constexpr int64_t kRows = 140'000;
  SeededGemm gemm(cpu_device(), {Format::kNvfp4, DType::kF32, 3, 16, 5, true}, Numbers::kExact);
  ASSERT_EQ(gemm.plan.workspace_bytes(kRows / 2), gemm.plan.workspace_bytes(kRows));
  const Values input = gemm.input(kRows);
  const std::vector<int64_t> sizes{60'000, 0, 75'000, 1, 4'000};
  EXPECT_TRUE(same_when_rounded(gemm.run(input, sizes), gemm.expected(input, sizes), 3, DType::kF32));
}

TEST(CpuLayout, PadsNeitherRowsNorColumns) {
  for (const Format format : kFormats) {
    for (const int64_t rows : {1, 63, 65, 2880}) {
      const int64_t k = 91 * int64_t{block_size(format)};
      const int64_t source_bytes = rows * (code_bytes(format, k) + 91);
      EXPECT_LT(cpu::kSlabPacking.group_bytes({format, DType::kBf16, rows, k}), source_bytes + 160);
    }
  }
}

TEST(CpuSwiglu, IsWithinAFewUlpsForEveryGate) {
  for (int step = -800; step <= 800; ++step) {
    const float gate = static_cast<float>(step) * 0.1093F;
    const std::array<float, 8> pairs{gate, 1, gate * 1e-6F, 1, gate * 1e30F, 1, gate * 2, 1};
    std::array<float, 4> got{};
    cpu::apply_gate<ActivationFunction::kSilu>({}, pairs.data(), 4, got.data());
    for (size_t lane = 0; lane < got.size(); ++lane) {
      const double g = pairs[2 * lane];
      const double want = g / (1 + std::exp(-g));
      ASSERT_NEAR(got[lane], want, 3e-7 * std::abs(want) + 1e-36) << g;
    }
  }
}

// At 1e30 the cube overflows, and the gate must still pass or shut.
TEST(CpuGelu, IsTheTanhFormForEveryGate) {
  for (int step = -100; step <= 100; ++step) {
    const float gate = static_cast<float>(step) * 0.1093F;
    const std::array<float, 6> pairs{gate, 1, gate * 1e-6F, 1, gate * 1e30F, 1};
    std::array<float, 3> got{};
    cpu::apply_gate<ActivationFunction::kGeluTanh>({}, pairs.data(), 3, got.data());
    for (size_t lane = 0; lane < got.size(); ++lane) {
      const double g = pairs[2 * lane];
      const double want = g / 2 * (1 + std::tanh(0.7978845608028654 * (g + 0.044715 * g * g * g)));
      ASSERT_NEAR(got[lane], want, 3e-7 * std::max(std::abs(want), std::min(std::abs(g), 1.0))) << g;
    }
  }
}

}  // namespace
}  // namespace blockscale::test
