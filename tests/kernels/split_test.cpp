// Each kernel that may split a dense GEMM's K, in every way that it could be cut.
#include "kernels/sm90/gemm_planner.h"
#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/streams.h"
#include "support/trials.h"

namespace blockscale::test {
namespace {

class SplitGemm : public KernelTest {
 protected:
  SeededGemm make(int64_t n, int64_t k, const Tuning& cut, int cores) const {
    Device forced = device();
    forced.tuning = cut;
    if (cores != 0) forced.cores = cores;
    const Numbers numbers = on_fp8_cores() ? Numbers::kSparse : Numbers::kExact;
    return {forced, {format(), dtype(), n, k, 0, true, input_quant()}, numbers, GetParam().kernel};
  }

  testing::AssertionResult is_right(const std::array<int64_t, 3>& shape, const Tuning& cut, int cores = 0) const {
    const auto [m, n, k] = shape;
    SeededGemm gemm = make(n, k, cut, cores);
    const Values input = gemm.input(m);
    const auto compare = input_quant() == InputQuant::kInt8 ? close_product : same_when_rounded;
    return compare(gemm.run(input), gemm.expected(input), n, dtype())
           << "\n  " << m << " x " << n << " x " << k << ", in tiles of " << cut.tile_slots << " and "
           << cut.cluster_ctas << " parts";
  }
};

// The last band, chunk and token tile are short. The shorter K leaves some CTAs no chunk, and the longer goes round the
// ring.
TEST_P(SplitGemm, IsExactInEveryNumberOfParts) {
  for (int32_t parts = 2; parts <= 8; ++parts) {
    ASSERT_TRUE(is_right({3, 60, 288}, {.cluster_ctas = parts}));
    ASSERT_TRUE(is_right({8 * parts + 13, 201, 4128}, {.tile_slots = 256, .cluster_ctas = parts}));
  }
}

// Rows of 200 go through TMA.
TEST_P(SplitGemm, IsExactInTilesOfEveryWidth) {
  for (int32_t slots = 8; slots <= 256; slots += slots < 32 ? 8 : 16) {
    for (const int32_t parts : {1, 3})
      ASSERT_TRUE(is_right({slots + 5, 200, 352}, {.tile_slots = slots, .cluster_ctas = parts}));
  }
}

// On a small GPU some of these have whole waves before the split one, and the others too many tasks to split at once.
TEST_P(SplitGemm, IsExactAfterWholeWaves) {
  for (const int64_t m : {17, 40, 70, 100, 130, 260})
    ASSERT_TRUE(is_right({m, 520, 416}, {.tile_slots = 16, .cluster_ctas = 2}, 4));
}

class StreamedGemm : public SplitGemm {
 protected:
  static Tuning streamed(int32_t slots) { return {.tile_slots = slots, .cluster_ctas = sm90::gemm::kStreamK}; }
};

// From many helpers for a task, and fewer chunks than SMs, to runs of over a task that follow whole waves.
TEST_P(StreamedGemm, IsExactOnAnyNumberOfSms) {
  for (const int cores : {2, 3, 5, 7, 16, 0}) {
    ASSERT_TRUE(is_right({70, 520, 416}, streamed(32), cores));
    ASSERT_TRUE(is_right({70, 201, 2592}, streamed(256), cores));
  }
}

TEST_P(StreamedGemm, IsExactInTilesOfEveryWidth) {
  for (int32_t slots = 16; slots <= 256; slots += 16) ASSERT_TRUE(is_right({slots + 69, 200, 352}, streamed(slots), 9));
}

// A flag that stayed raised would pass the last call's sums for this one's.
TEST_P(StreamedGemm, LeavesNothingInTheWorkspaceThatMisleadsTheNextCall) {
  SeededGemm gemm = make(520, 2592, streamed(128), 0);
  GemmTrial trial(gemm, gemm.input(130));
  for (int call = 0; call < 4; ++call) {
    const Values input = gemm.input(130);
    trial.input.write(input);
    trial.enqueue();
    ASSERT_TRUE(same_when_rounded(trial.result(), gemm.expected(input), 520, dtype()));
  }
}

// Each call may start while the one before still runs, and adds to that one's output.
TEST_P(StreamedGemm, SharesAWorkspaceWithTheCallsAroundItInAGraph) {
  SeededGemm gemm = make(520, 2592, streamed(128), 0);
  const std::array trials{GemmTrial(gemm, gemm.input(130)), GemmTrial(gemm, gemm.input(130))};
  const Tensor output(device(), DType::kF32, 130, 520);
  const Stream stream;
  const auto enqueue = [&](int call) {
    GemmArgs args = trials[call % 2].args(stream.get());
    args.workspace = trials[0].args().workspace;
    args.output = output.data();
    args.output_stride = output.stride();
    args.linear = {1, call == 0 ? 0.0F : 0.5F, output.data(), output.stride(), DType::kF32};
    gemm.plan.run(gemm.weights, args);
  };
  for (int call = 0; call < 4; ++call) {
    enqueue(call);
    stream.synchronize();
  }
  const Values apart = output.read("the output");
  const Graph graph(stream, [&] {
    for (int call = 0; call < 4; ++call) enqueue(call);
  });
  graph.replay(stream);
  graph.replay(stream);
  stream.synchronize();
  EXPECT_TRUE(same_values(output.read("the output"), apart, 520));
}

std::vector<KernelCase> split_cases() {
  std::vector<KernelCase> cases = forced_cases(Op::kGemm);
  std::erase_if(cases, [](const KernelCase& one) {
    return !one.kernel.ends_with("_split") && one.kernel.find("_skinny") == std::string_view::npos;
  });
  std::erase_if(cases, [](const KernelCase& one) {
    const bool takes_codes = one.kernel.starts_with("sm1") || one.kernel.find("fp4_fp8_") != std::string_view::npos;
    return is_block_scaled(one.input_quant) && !takes_codes;
  });
  return on_gpu(cases);
}

std::vector<KernelCase> streamed_cases() {
  std::vector<KernelCase> cases = split_cases();
  std::erase_if(
      cases, [](const KernelCase& one) { return !one.kernel.starts_with("sm90") || !one.kernel.ends_with("_split"); });
  return cases;
}

INSTANTIATE_TEST_SUITE_P(Kernels, SplitGemm, testing::ValuesIn(split_cases()), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Kernels, StreamedGemm, testing::ValuesIn(streamed_cases()), testing::PrintToStringParamName());

}  // namespace
}  // namespace blockscale::test
