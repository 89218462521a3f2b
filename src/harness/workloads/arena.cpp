#include "harness/workloads/arena.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace blockscale {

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
  workspace_ = Buffer(settings_.device, bytes);
  return {workspace_.data(), bytes};
}

void Arena::make_copies() {
  constexpr int64_t kMostCopies = 1024;  // A timed burst makes no more calls.
  const int64_t bytes = std::ssize(initial_);
  const ColdCachePolicy policy = settings_.timer.cold_cache_policy();
  const int64_t wanted = std::clamp(ceil_div(policy.bytes_between_uses, bytes), policy.least_copies, kMostCopies);
  count_ = settings_.repeats ? std::min(wanted, 1 + policy.spare_bytes / bytes) : 1;
  copies_ = Buffer(settings_.device, count_ * bytes);
  result_ = Buffer(cpu_device(), bytes);
  reset_first_copy();
  for (int64_t made = 1; made < count_; made *= 2) {
    copy_bytes(settings_.device, at({}, made), at({}, 0), std::min(made, count_ - made) * bytes);
  }
}

void Arena::reset_first_copy() {
  if (workspace_.bytes() > 0) settings_.timer.fill(workspace_.data(), kPoison, workspace_.bytes());
  copy_bytes(settings_.device, copies_.data(), initial_.data(), std::ssize(initial_));
}

double Arena::error_of_first_copy(const Launch& launch) {
  copy_bytes(settings_.device, result_.data(), copies_.data(), result_.bytes());
  const double error = launch.error();
  return std::isnan(error) ? std::numeric_limits<double>::infinity() : error;
}

Outcome Arena::measure(const Launch& launch) {
  if (count_ == 0) make_copies();
  reset_first_copy();
  launch.call(0, nullptr);
  Outcome outcome{.rel_error = error_of_first_copy(launch), .tolerance = launch.tolerance};
  if (!settings_.repeats) return outcome;
  reset_first_copy();
  outcome.timing = settings_.timer.time(count_, launch.call, *settings_.repeats);
  if (launch.repeatable) outcome.rel_error = std::max(outcome.rel_error, error_of_first_copy(launch));
  return outcome;
}

}  // namespace blockscale
