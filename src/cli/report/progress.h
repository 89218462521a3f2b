#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

namespace indicators {
class ProgressBar;
}

namespace blockscale::cli {

// A bar on standard error, if that is a terminal. It is erased at the end.
class Progress {
 public:
  explicit Progress(std::string_view label);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void update(int64_t done, int64_t total);
  // Until the next update, so that a line can be printed.
  void erase();

 private:
  std::unique_ptr<indicators::ProgressBar> bar_;
  int64_t shown_percent_ = -1;
};

}  // namespace blockscale::cli
