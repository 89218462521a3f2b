#pragma once

#include <cstdint>

namespace blockscale {

// SplitMix64. The standard distributions differ between libraries, and a seed should mean one thing everywhere.
class Random {
 public:
  explicit Random(uint64_t seed, uint64_t stream = 0) : state_(mix(mix(seed) + stream)) {}

  uint64_t bits() { return mix(state_ += 0x9E3779B97F4A7C15); }
  int64_t below(int64_t bound) { return static_cast<int64_t>(bits() % static_cast<uint64_t>(bound)); }
  // Both ends are included.
  int between(int lowest, int highest) { return lowest + static_cast<int>(below(highest - lowest + 1)); }
  // In [0, 1).
  float uniform() { return static_cast<float>(bits() >> 40) * 0x1p-24F; }
  // Mean 0 and variance 1: the sum of four uniform numbers, which is close to normal and far cheaper.
  float bell() {
    const uint64_t word = bits();
    int32_t sum = 0;
    for (int shift = 0; shift < 64; shift += 16) sum += static_cast<int16_t>(word >> shift);
    return static_cast<float>(sum) * (1.7320508F / 65536);
  }

 private:
  static uint64_t mix(uint64_t word) {
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
    word = (word ^ word >> 27) * 0x94D049BB133111EB;
    return word ^ word >> 31;
  }

  uint64_t state_;
};

}  // namespace blockscale
