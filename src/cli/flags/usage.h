#pragma once

#include "base/error.h"

namespace blockscale::cli {

// Flags that make no sense, found after they were parsed. The exit status is kWrongUsage.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void misuse(fmt::format_string<Args...> sentence, Args&&... args) {
  throw UsageError(fmt::format(sentence, std::forward<Args>(args)...));
}

}  // namespace blockscale::cli
