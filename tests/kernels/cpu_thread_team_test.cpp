#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <vector>

#include "kernels/cpu/thread_team.h"

namespace blockscale::cpu {
namespace {

// Each task reads what other tasks wrote in the step before.
void expect_steps_in_order() {
  constexpr int kSteps = 200;
  constexpr int kValues = 37;
  std::vector<std::vector<int>> values(kSteps + 1, std::vector<int>(kValues));
  ThreadTeam::run([&] {
    for (int step = 0; step < kSteps; ++step) {
      ThreadTeam::for_each(0, [](int64_t, int) { ADD_FAILURE(); });
      ThreadTeam::for_each(kValues,
                           [&](int64_t index, int) { values[step + 1][index] += std::ranges::min(values[step]) + 1; });
    }
  });
  EXPECT_EQ(values.back(), std::vector<int>(kValues, kSteps));
}

TEST(CpuCrew, FinishesAStepBeforeTheNextOnAnyNumberOfThreads) {
  for (const int threads : {1, 2, 9}) {
    const ThreadScope scope(threads);
    expect_steps_in_order();
  }
}

// There OpenMP gives it one thread, whatever it asks for.
TEST(CpuCrew, RunsInsideTheCallersOwnParallelRegion) {
#pragma omp parallel num_threads(2)
  {
    const ThreadScope scope(3);
    expect_steps_in_order();
  }
}

TEST(CpuCrew, PutsEveryThreadToWorkInEveryStep) {
  constexpr int kThreads = 3;
  const ThreadScope scope(kThreads);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);  // Only a failure reaches it.
  ThreadTeam::run([&] {
    EXPECT_EQ(thread_count(), kThreads);
    for (int step = 0; step < 3; ++step) {
      std::atomic<int> at_work = 0;
      ThreadTeam::for_each(kThreads, [&](int64_t, int) {
        ++at_work;
        while (at_work < kThreads && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
        EXPECT_EQ(at_work, kThreads);
      });
    }
  });
}

}  // namespace
}  // namespace blockscale::cpu
