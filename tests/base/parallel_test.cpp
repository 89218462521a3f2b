#include "base/parallel.h"

#include <gtest/gtest.h>

#include <vector>

#include "base/error.h"

namespace blockscale {
namespace {

TEST(ParallelFor, VisitsEveryIndexOnce) {
  std::vector<int> visits(1000);
  parallel_for(1000, [&](int64_t index, int) { ++visits[index]; });
  EXPECT_EQ(visits, std::vector<int>(1000, 1));
}

TEST(ParallelFor, RethrowsOnTheCallingThread) {
  EXPECT_THROW(parallel_for(100, [](int64_t index, int) { fail(Status::kIo, "index {}", index); }), Error);
}

}  // namespace
}  // namespace blockscale
