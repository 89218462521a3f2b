#pragma once

#include "emulator/machine.h"

namespace blockscale::emulator {

inline uint64_t in_rank(uint64_t address, uint64_t rank) {
  return (address & ((1 << kRankShift) - 1)) | (rank & 0xFF) << kRankShift;
}

// An mbarrier's 8 bytes. Poison is not a valid one.
struct CountingBarrier {
  int32_t bytes;
  uint16_t pending;
  uint16_t arrivals : 14;
  uint16_t phase : 1;
  uint16_t invalid : 1;

  static CountingBarrier& at(const Lanes& lanes, uint64_t address) {
    auto& barrier = *reinterpret_cast<CountingBarrier*>(lanes.locate(Space::kClusterShared, address, 8, 8));
    if (barrier.invalid != 0) throw Fault("the barrier is not initialised");
    return barrier;
  }

  void update(int arrived, int64_t more_bytes) {
    if (arrived > pending) throw Fault("the barrier has had all its arrivals");
    pending -= arrived;
    bytes += static_cast<int32_t>(more_bytes);
    if (pending != 0 || bytes != 0) return;
    pending = arrivals;
    phase ^= 1;
  }
};

}  // namespace blockscale::emulator
