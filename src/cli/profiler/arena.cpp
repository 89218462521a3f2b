#include "cli/profiler/arena.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace blockscale::cli {

Arena::Array Arena::add(int64_t bytes) {
  const Array array{std::ssize(initial_)};
  initial_.resize(initial_.size() + round_up(bytes, kBufferAlignment), std::byte{kPoison});
  return array;
}

Arena::Array Arena::add(const void* data, int64_t bytes) {
  const Array array = add(bytes);
  if (bytes > 0) std::memcpy(initial(array), data, bytes);
  return array;
}

Workspace Arena::workspace(int64_t bytes) {
  workspace_ = {};
  workspace_ = Buffer(rig_.device, bytes);
  return {workspace_.data(), bytes};
}

void Arena::make_copies() {
  constexpr int64_t kMostCopies = 1024;  // A timed burst makes no more calls.
  const int64_t bytes = std::ssize(initial_);
  const ColdCachePolicy policy = rig_.meter.cold_cache_policy();
  const int64_t wanted = std::clamp(ceil_div(policy.bytes_between_uses, bytes), policy.least_copies, kMostCopies);
  count_ = rig_.repeats ? std::min(wanted, 1 + policy.spare_bytes / bytes) : 1;
  copies_ = Buffer(rig_.device, count_ * bytes);
  result_ = Buffer(cpu_device(), bytes);
  reset_first_copy();
  for (int64_t made = 1; made < count_; made *= 2) {
    copy_bytes(rig_.device, at({}, made), at({}, 0), std::min(made, count_ - made) * bytes);
  }
}

void Arena::reset_first_copy() {
  if (workspace_.bytes() > 0) rig_.meter.fill(workspace_.data(), kPoison, workspace_.bytes());
  copy_bytes(rig_.device, copies_.data(), initial_.data(), std::ssize(initial_));
}

double Arena::error_of_first_copy(const Trial& trial) {
  copy_bytes(rig_.device, result_.data(), copies_.data(), result_.bytes());
  const double error = trial.error();
  return std::isnan(error) ? std::numeric_limits<double>::infinity() : error;
}

Outcome Arena::measure(const Trial& trial) {
  if (count_ == 0) make_copies();
  reset_first_copy();
  trial.call(0, nullptr);
  Outcome outcome{.rel_error = error_of_first_copy(trial), .tolerance = trial.tolerance};
  if (!rig_.repeats) return outcome;
  reset_first_copy();
  outcome.timing = rig_.meter.time(count_, trial.call, *rig_.repeats);
  if (trial.repeatable) outcome.rel_error = std::max(outcome.rel_error, error_of_first_copy(trial));
  return outcome;
}

}  // namespace blockscale::cli
