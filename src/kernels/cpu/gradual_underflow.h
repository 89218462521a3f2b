#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace blockscale::cpu {

// Turns flush-to-zero off on this thread until the end of the scope. A caller may have set it, and the smallest E8M0
// scale is a subnormal float.
class GradualUnderflow {
 public:
  GradualUnderflow() : previous_(read_control()) {
    if ((previous_ & kFlushBits) != 0) write_control(previous_ & ~kFlushBits);
  }
  ~GradualUnderflow() {
    if ((previous_ & kFlushBits) != 0) write_control(previous_);
  }
  GradualUnderflow(const GradualUnderflow&) = delete;
  GradualUnderflow& operator=(const GradualUnderflow&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushBits = 0x8040;  // MXCSR's FTZ and DAZ.
  static uint64_t read_control() { return _mm_getcsr(); }
  static void write_control(uint64_t bits) { _mm_setcsr(static_cast<uint32_t>(bits)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushBits = uint64_t{1} << 24;  // FPCR's FZ.
  static uint64_t read_control() {
    uint64_t bits = 0;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void write_control(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
  static constexpr uint64_t kFlushBits = 0;
  static uint64_t read_control() { return 0; }
  static void write_control(uint64_t /*bits*/) {}
#endif

  uint64_t previous_;
};

}  // namespace blockscale::cpu
