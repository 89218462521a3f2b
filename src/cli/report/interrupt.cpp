#include "cli/report/interrupt.h"

#include <semaphore.h>

#include <atomic>

namespace blockscale::cli {
namespace {

// Posting to a semaphore is among the few things that a signal handler may do.
sem_t wake_up;
std::atomic<int> caught_signal = 0;

extern "C" void pass_on_signal(int signal) {
  caught_signal = signal;
  sem_post(&wake_up);
}

}  // namespace

InterruptGuard::InterruptGuard(std::function<void()> last_words) {
  sem_init(&wake_up, 0, 0);
  watcher_ = std::thread([last_words = std::move(last_words)] {
    while (sem_wait(&wake_up) != 0) {
    }
    if (caught_signal == 0) return;
    last_words();
    std::signal(caught_signal, SIG_DFL);
    std::raise(caught_signal);
  });
  for (size_t i = 0; i < kSignals.size(); ++i) {
    previous_[i] = std::signal(kSignals[i], pass_on_signal);
    if (previous_[i] == SIG_IGN) std::signal(kSignals[i], SIG_IGN);  // As under nohup.
  }
}

InterruptGuard::~InterruptGuard() {
  for (size_t i = 0; i < kSignals.size(); ++i) std::signal(kSignals[i], previous_[i]);
  sem_post(&wake_up);
  watcher_.join();
}

}  // namespace blockscale::cli
