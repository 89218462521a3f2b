#include "base/parallel.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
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

TEST(ParallelFor, KeepsToTheThreadsOfItsScope) {
  const int before = thread_count();
  for (const int threads : {1, 3}) {
    const ThreadScope scope(threads);
    EXPECT_EQ(thread_count(), threads);
    parallel_for(1000, [&](int64_t, int thread) { EXPECT_LT(thread, threads); });
  }
  EXPECT_EQ(thread_count(), before);
}

TEST(ParallelFor, RunsInAForkedChild) {
  const ThreadScope scope(2);
  std::atomic<int> visits = 0;
  const auto count = [&] { parallel_for(100, [&](int64_t, int) { ++visits; }); };
  count();
  const pid_t child = fork();
  ASSERT_NE(child, -1);
  if (child == 0) {
    alarm(60);  // Ends a child that waits for threads that it does not have.
    count();
    _exit(visits == 200 ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace blockscale
