#include "cli/commands/child_process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <system_error>
#include <thread>
#include <utility>

#include "base/error.h"

namespace blockscale::cli {
namespace {

[[noreturn]] void fail_to_start() {
  fail(Status::kIo, "cannot start a child process: {}", std::generic_category().message(errno));
}

}  // namespace

ChildProcess::ChildProcess(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), program_invocation_name);
  std::vector<char*> words;
  words.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) words.push_back(argument.data());
  words.push_back(nullptr);
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_to_start();
  id_ = fork();
  if (id_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(ends[1], STDOUT_FILENO);
    execv("/proc/self/exe", words.data());
    _exit(127);
  }
  close(ends[1]);
  output_ = ends[0];
  if (id_ > 0) return;
  close(output_);
  fail_to_start();
}

std::optional<std::string> ChildProcess::read_line(std::chrono::duration<double> limit) {
  using std::chrono::steady_clock;
  const auto deadline = steady_clock::now() + limit;
  for (std::string line;;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - steady_clock::now()).count();
    pollfd waiting{output_, POLLIN, 0};
    const int ready = poll(&waiting, 1, static_cast<int>(std::max<int64_t>(left, 0)));
    if (ready < 0 && errno == EINTR) continue;
    timed_out_ = ready == 0;
    char letter = 0;
    if (ready <= 0 || read(output_, &letter, 1) != 1) return std::nullopt;
    if (letter == '\n') return line;
    line += letter;
  }
}

ChildProcess::Ending ChildProcess::end() {
  constexpr int kMostWaits = 500;
  if (id_ < 0) return {};
  const pid_t id = std::exchange(id_, -1);
  kill(id, SIGKILL);
  close(output_);
  int status = 0;
  for (int waits = 0; waitpid(id, &status, WNOHANG) == 0; ++waits) {
    if (waits == kMostWaits) return {"does not end"};
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  if (!WIFSIGNALED(status)) return {fmt::format("exited with status {}", WEXITSTATUS(status))};
  const int signal = WTERMSIG(status);
  return {fmt::format("was ended by signal {}", signal),
          signal == SIGKILL || signal == SIGTERM || signal == SIGINT || signal == SIGHUP};
}

}  // namespace blockscale::cli
