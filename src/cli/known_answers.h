// The problems that one kernel must get right before it is trusted.
#pragma once

#include <list>
#include <memory>

#include "cli/profiler/workload.h"

namespace blockscale::cli {

// Fails with a sentence unless the kernel's answer is the reference's.
void check_answer(Workload& workload, const Case& point, const Kernel& kernel);

class KnownAnswers {
 public:
  explicit KnownAnswers(const Device& device) : meter_(make_meter(device)), rig_{device, *meter_} {}

  void check(const Kernel& kernel);

 private:
  // Kernels that take the same operands follow each other, so the last one's problems are kept.
  struct Kept {
    Case point;
    std::unique_ptr<Workload> workload;
  };

  std::unique_ptr<Meter> meter_;
  Rig rig_;
  std::list<Kept> kept_;
};

}  // namespace blockscale::cli
