// A role's place in a ring of stages. Each role walks the ring with its own copy.
#pragma once

#include <cstdint>

namespace blockscale::cuda {

// A consumer waits on a stage's `full` barrier with parity(). A producer waits on its `empty` barrier with the
// opposite one, and so passes at once on the first lap.
template <int kStages>
class RingPosition {
 public:
  __device__ uint32_t stage() const { return kCounts ? count_ % kStages : count_; }
  __device__ uint32_t parity() const { return kCounts ? count_ / kStages % 2 : parity_; }

  __device__ void advance() {
    if (++count_ < kStages || kCounts) return;
    count_ = 0;
    parity_ ^= 1;
  }

  __device__ void skip(uint32_t stages) {
    count_ += stages;
    if constexpr (!kCounts) {
      parity_ ^= count_ / kStages % 2;
      count_ %= kStages;
    }
  }

  // Moves back by fewer stages than a lap has. Two laps forward change nothing, so it goes the long way round.
  __device__ void step_back(uint32_t stages) { skip(kCounts ? -stages : 2 * kStages - stages); }

 private:
  // With a power of two, one running count holds both the stage and the parity, which saves a register.
  static constexpr bool kCounts = (kStages & (kStages - 1)) == 0;

  uint32_t count_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace blockscale::cuda
