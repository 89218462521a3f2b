#pragma once

#include <array>
#include <csignal>
#include <functional>
#include <thread>

namespace blockscale::cli {

// While it lives, SIGINT, SIGTERM and SIGHUP run `last_words` on a thread of its own, whatever the others are busy
// with, and then end the process as they would have. There may be one at a time.
class InterruptGuard {
 public:
  explicit InterruptGuard(std::function<void()> last_words);
  InterruptGuard(const InterruptGuard&) = delete;
  InterruptGuard& operator=(const InterruptGuard&) = delete;
  ~InterruptGuard();

 private:
  static constexpr std::array kSignals{SIGINT, SIGTERM, SIGHUP};

  std::array<void (*)(int), kSignals.size()> previous_{};
  std::thread watcher_;
};

}  // namespace blockscale::cli
