#pragma once

#include <cfenv>

namespace blockscale::test {

// Makes this thread flush subnormal inputs and results until the end of the scope, as a -ffast-math program does.
class FlushToZero {
 public:
  FlushToZero() {
    std::fegetenv(&saved_);
    std::fenv_t flushing = saved_;
#ifdef __x86_64__
    flushing.__mxcsr |= 0x8040;
#else
    flushing.__fpcr |= 1U << 24;
#endif
    std::fesetenv(&flushing);
  }
  ~FlushToZero() { std::fesetenv(&saved_); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;

  static bool is_on() {
    const volatile float smallest_normal = 0x1p-126F;
    const volatile float half = smallest_normal / 2;
    return half == 0;
  }

 private:
  std::fenv_t saved_{};
};

}  // namespace blockscale::test
