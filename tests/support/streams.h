// CUDA streams and graphs. Only tests that found a GPU may make them.
#pragma once

#include <functional>
#include <memory>

namespace blockscale::test {

// It does not wait for the default stream, so work that strays there is out of order and shows.
class Stream {
 public:
  Stream();

  void* get() const { return stream_.get(); }
  void synchronize() const;
  // Holds back what follows for a few milliseconds.
  void stall() const;
  void copy(void* to, const void* from, int64_t bytes) const;

 private:
  std::shared_ptr<void> stream_;
};

// Capturing fails if `enqueue` allocates, synchronises or uses another stream.
class Graph {
 public:
  Graph(const Stream& stream, const std::function<void()>& enqueue);

  void replay(const Stream& stream) const;

 private:
  std::shared_ptr<void> executable_;
};

}  // namespace blockscale::test
