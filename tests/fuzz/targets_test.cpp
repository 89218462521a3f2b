// The fuzzers' targets without libFuzzer: on their seeds, and on damage that is the same at every run.
#include "fuzz/targets.h"

#include <gtest/gtest.h>

#include <ostream>

#include "base/random.h"

namespace blockscale::fuzz {

std::ostream& operator<<(std::ostream& out, const Target& target) { return out << target.name; }

namespace {

std::string damaged(std::string bytes, Random& random) {
  constexpr auto kNumbers = std::to_array<std::string_view>({"0", "1", "-1", "8193", "2147483648", "1e99", "NaN"});
  const auto at = static_cast<size_t>(random.below(std::ssize(bytes)));
  switch (random.below(4)) {
    case 0: bytes[at] = static_cast<char>(bytes[at] ^ 1 << random.below(8)); break;
    case 1: bytes[at] = static_cast<char>(random.below(2) - 1); break;
    case 2: bytes.erase(at, random.between(1, 60)); break;
    default:
      const size_t digit = std::min(bytes.find_first_of("0123456789", at), bytes.size());
      bytes.replace(digit, 1, kNumbers.at(random.below(kNumbers.size())));
  }
  return bytes;
}

using FuzzTarget = testing::TestWithParam<Target>;

// Or the fuzzer would never get past the first refusal.
TEST_P(FuzzTarget, TakesItsSeeds) {
  for (const std::string& seed : GetParam().seeds()) EXPECT_TRUE(GetParam().read(seed)) << seed;
}

TEST_P(FuzzTarget, KeepsItsPromisesOnDamagedSeeds) {
  Random random(1);
  int refused = 0;
  for (const std::string& seed : GetParam().seeds()) {
    for (int trial = 0; trial < 100; ++trial) {
      const std::string input = damaged(seed, random);
      ASSERT_NO_THROW(refused += GetParam().read(input) ? 0 : 1) << testing::PrintToString(input);
    }
  }
  EXPECT_GT(refused, 0);
}

INSTANTIATE_TEST_SUITE_P(Parsers, FuzzTarget, testing::ValuesIn(kTargets), testing::PrintToStringParamName());

}  // namespace
}  // namespace blockscale::fuzz
