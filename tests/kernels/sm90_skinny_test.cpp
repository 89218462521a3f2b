// The skinny kernel in each way of splitting a product that this GPU's cost model has a use for.
#include <set>

#include "kernels/sm90/planner.h"
#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/trials.h"

namespace blockscale::test {
namespace {

using Skinny = KernelTest;

// The last band, chunk and token tile are short. The shorter K leaves some blocks no chunk, and the longer goes round
// the ring.
TEST_P(Skinny, IsRightInEverySplit) {
  for (const int64_t k : {288, 4128}) {
    std::set<int> seen;
    for (const int64_t n : {60, 188, 700, 1076, 2100, 4276}) {
      for (const int64_t m : {3, 30, 61, 130}) {
        const int blocks = sm90::skinny_split({.format = format(), .m = m, .n = n, .k = k}, device()).ctas;
        if (!seen.insert(blocks).second) continue;
        SeededGemm gemm(device(), {format(), dtype(), n, k, 0, true}, Numbers::kTrained, GetParam().kernel);
        const Values input = gemm.input(m);
        ASSERT_TRUE(close_product(gemm.run(input), gemm.expected(input), n, dtype()))
            << m << " x " << n << " x " << k << " in " << blocks << " blocks";
      }
    }
    EXPECT_GE(seen.size(), 3);
  }
}

std::vector<KernelCase> skinny_cases() {
  std::vector<KernelCase> cases = forced_cases(Op::kGemm);
  std::erase_if(cases, [](const KernelCase& one) {
    return !one.kernel.ends_with("_skinny") || is_block_scaled(one.input_quant);
  });
  return cases;
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Skinny);
INSTANTIATE_TEST_SUITE_P(Kernels, Skinny, testing::ValuesIn(skinny_cases()), testing::PrintToStringParamName());

}  // namespace
}  // namespace blockscale::test
