// The problems that one kernel must get right before it is trusted.
#pragma once

#include <list>
#include <memory>

#include "harness/workloads/workload.h"

namespace blockscale {

// Problems of each operation that the kernel serves and does not refuse. Fails if there is none.
std::vector<Case> first_use_cases(const Kernel& kernel, const Device& device);

// Fails with a sentence unless the kernel's answer is the reference's.
void check_answer(Workload& workload, const Case& point, const Kernel& kernel);

class KnownAnswers {
 public:
  explicit KnownAnswers(const Device& device) : timer_(make_timer(device)), settings_{device, *timer_} {}

  void check(const Kernel& kernel);

 private:
  // Kernels that take the same operands follow each other, so their problems are kept.
  struct Kept {
    Case point;
    std::unique_ptr<Workload> workload;
  };

  std::unique_ptr<Timer> timer_;
  RunSettings settings_;
  std::list<Kept> kept_;
};

}  // namespace blockscale
