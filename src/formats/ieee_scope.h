#pragma once

#include <cfenv>

namespace blockscale {

// Until the end of the scope this thread rounds to nearest and keeps subnormals, whatever the application has set.
// Each worker needs its own: the mode belongs to a thread.
class IeeeScope {
 public:
  IeeeScope() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~IeeeScope() { std::fesetenv(&saved_); }
  IeeeScope(const IeeeScope&) = delete;
  IeeeScope& operator=(const IeeeScope&) = delete;

 private:
  std::fenv_t saved_{};
};

}  // namespace blockscale
