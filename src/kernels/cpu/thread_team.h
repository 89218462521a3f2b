// Threads that stay together for all the steps of a call.
//
// An OpenMP loop ends only once every thread has turned up, which on a busy machine costs a time slice of the
// scheduler's. A team pays that once a call: a step ends when its tasks are done, whoever did them.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>

#include "base/parallel.h"

namespace blockscale::cpu {

class ThreadTeam {
 public:
  using Task = std::function<void(int64_t index, int unused)>;

  // Calls steps() on one thread, while the others stand by for its calls of for_each. Neither may throw.
  template <class Steps>
  static void run(const Steps& steps) {
    ThreadTeam team;
    const int threads = thread_count();
    std::atomic<bool> led = false;
    const auto join = [&](int64_t, int) noexcept {
      if (led.exchange(true)) return team.work_until([&] { return team.dismissed_.load(); });
      const ThreadScope scope(threads);
      led_by_this_thread() = &team;
      steps();
      led_by_this_thread() = nullptr;
      team.dismissed_ = true;
    };
    parallel_for(threads, std::cref(join));
  }

  // As parallel_for, which it is outside `run`.
  static void for_each(int64_t count, const Task& task) {
    ThreadTeam* const team = led_by_this_thread();
    if (team == nullptr) return parallel_for(count, task);
    const int64_t end = team->posted_ + count;
    team->task_ = &task;
    team->first_ticket_ = team->posted_;
    team->posted_ = end;
    team->work_until([&] { return team->done_ == end; });
  }

 private:
  static ThreadTeam*& led_by_this_thread() {
    thread_local ThreadTeam* team = nullptr;
    return team;
  }

  static void pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  // Tickets count on from step to step. A step lasts while one of its tickets is held, so its task cannot change then.
  template <class Condition>
  void work_until(const Condition& finished) {
    constexpr int64_t kSpinsBeforeYielding =
        4096;  // About a task's time. After it, the holder is probably not running.
    for (int64_t spins = 0; !finished();) {
      if (int64_t ticket = taken_; ticket < posted_) {
        if (!taken_.compare_exchange_weak(ticket, ticket + 1)) continue;
        (*task_)(ticket - first_ticket_, 0);
        ++done_;
        spins = 0;
      } else if (++spins < kSpinsBeforeYielding) {
        pause();
      } else {
        std::this_thread::yield();
      }
    }
  }

  // Each group has a cache line of its own.
  alignas(64) std::atomic<int64_t> posted_ = 0;
  std::atomic<bool> dismissed_ = false;
  const Task* task_ = nullptr;
  int64_t first_ticket_ = 0;
  alignas(64) std::atomic<int64_t> taken_ = 0;
  alignas(64) std::atomic<int64_t> done_ = 0;
};

}  // namespace blockscale::cpu
