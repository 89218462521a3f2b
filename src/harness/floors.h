// The least time that a device could take, by its own measured rates.
#pragma once

#include <cstdint>
#include <map>

#include "arch/buffer.h"
#include "harness/workloads/workload.h"

namespace blockscale {

class Floors {
 public:
  explicit Floors(const RunSettings& settings);

  // A short read is timed at its own length, since it is far from the peak rate.
  Floor of(const Cost& cost, const MmaProbe* probe);
  double bytes_per_us() { return static_cast<double>(longest_bytes_) / read_us(longest_bytes_); }

 private:
  double read_us(int64_t bytes);

  Timer& timer_;
  int64_t longest_bytes_;  // Longer reads take time in proportion.
  Buffer memory_;
  std::map<int64_t, double> known_us_;
};

}  // namespace blockscale
