// The one exception type. Not for .cu files: nvcc cannot compile fmt.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace blockscale {

// The values are the C API's.
enum class Status : int32_t { kInvalidArgument = 1, kUnsupported, kBadFile, kIo, kOutOfMemory, kCuda, kInternal };

class Error : public std::runtime_error {
 public:
  Error(Status status, const std::string& sentence) : std::runtime_error(sentence), status_(status) {}
  Status status() const { return status_; }

 private:
  Status status_;
};

// The sentence names the thing, what was found, what was expected, and any remedy.
template <class... Args>
[[noreturn]] void fail(Status status, fmt::format_string<Args...> sentence, Args&&... args) {
  throw Error(status, fmt::format(sentence, std::forward<Args>(args)...));
}

}  // namespace blockscale
