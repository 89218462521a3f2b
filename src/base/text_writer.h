#pragma once

#include <string>

#include "base/atomic_file.h"

namespace blockscale {

// Writes a long text from many short parts, and holds only a little of it.
class TextWriter {
 public:
  explicit TextWriter(AtomicFile& file, int64_t offset = 0) : file_(file), offset_(offset) {}

  int64_t end() const { return offset_ + std::ssize(held_); }

  void add(std::string_view part) {
    constexpr size_t kMostHeldBytes = 1 << 20;
    held_ += part;
    if (held_.size() >= kMostHeldBytes) flush();
  }
  void flush() {
    file_.write_at(offset_, {reinterpret_cast<const uint8_t*>(held_.data()), held_.size()});
    offset_ = end();
    held_.clear();
  }

 private:
  AtomicFile& file_;
  int64_t offset_;
  std::string held_;
};

}  // namespace blockscale
