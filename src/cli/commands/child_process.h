// This command, run again in a process of its own.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace blockscale::cli {

// It is killed at the end of the scope, and if this process dies.
class ChildProcess {
 public:
  explicit ChildProcess(std::vector<std::string> arguments);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess() { end(); }

  // Of its standard output. Nothing if it ends first, or the time runs out.
  std::optional<std::string> read_line(std::chrono::duration<double> limit);
  bool timed_out() const { return timed_out_; }

  struct Ending {
    std::string how;        // As in "was ended by signal 11".
    bool was_told = false;  // To end, by a signal that no fault of its own would raise.
  };
  // Waits only a little, since a process that is stuck in a driver outlives even this.
  Ending end();

 private:
  pid_t id_ = -1;
  int output_ = -1;
  bool timed_out_ = false;
};

}  // namespace blockscale::cli
