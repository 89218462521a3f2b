// Each kernel that may split a dense GEMM's K, in every way that it could be cut.
#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/trials.h"

namespace blockscale::test {
namespace {

class SplitGemm : public KernelTest {
 protected:
  testing::AssertionResult is_right(const std::array<int64_t, 3>& shape, const Tuning& cut, int cores = 0) const {
    const auto [m, n, k] = shape;
    Device forced = device();
    forced.tuning = cut;
    if (cores != 0) forced.cores = cores;
    const Numbers numbers = on_fp8_cores() ? Numbers::kSparse : Numbers::kExact;
    SeededGemm gemm(forced, {format(), dtype(), n, k, 0, true, input_quant()}, numbers, GetParam().kernel);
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

INSTANTIATE_TEST_SUITE_P(Kernels, SplitGemm, testing::ValuesIn(split_cases()), testing::PrintToStringParamName());

}  // namespace
}  // namespace blockscale::test
