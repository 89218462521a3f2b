#include "support/streams.h"

#include "arch/cuda.h"
#include "base/error.h"

#if BLOCKSCALE_HAS_CUDA

#include <cuda_runtime_api.h>

#include <chrono>
#include <thread>

namespace blockscale::test {
namespace {

cudaStream_t native(const Stream& stream) { return static_cast<cudaStream_t>(stream.get()); }

}  // namespace

Stream::Stream() {
  cudaStream_t stream = nullptr;
  cuda::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  stream_ = {stream, cudaStreamDestroy};
}

void Stream::synchronize() const { cuda::check(cudaStreamSynchronize(native(*this)), "waiting for a stream"); }

void Stream::stall() const {
  const cudaHostFn_t sleep = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(3)); };
  cuda::check(cudaLaunchHostFunc(native(*this), sleep, nullptr), "stalling a stream");
}

void Stream::copy(void* to, const void* from, int64_t bytes) const {
  cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(*this)), "copying on a stream");
}

Graph::Graph(const Stream& stream, const std::function<void()>& enqueue) {
  cudaGraph_t graph = nullptr;
  cuda::check(cudaStreamBeginCapture(native(stream), cudaStreamCaptureModeGlobal), "starting a capture");
  try {
    enqueue();
  } catch (...) {
    cudaStreamEndCapture(native(stream), &graph);  // Or every later test would fail too.
    throw;
  }
  cuda::check(cudaStreamEndCapture(native(stream), &graph), "capturing a graph");
  const std::shared_ptr<void> owner(graph, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  cuda::check(cudaGraphInstantiate(&executable, graph, 0), "instantiating a graph");
  executable_ = {executable, cudaGraphExecDestroy};
}

void Graph::replay(const Stream& stream) const {
  cuda::check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(executable_.get()), native(stream)), "replaying a graph");
}

}  // namespace blockscale::test

#else

namespace blockscale::test {

Stream::Stream() { fail(Status::kUnsupported, "no stream can be made: {}", cuda::why_no_device()); }
void Stream::synchronize() const {}
void Stream::stall() const {}
void Stream::copy(void* /*to*/, const void* /*from*/, int64_t /*bytes*/) const {}
Graph::Graph(const Stream& /*stream*/, const std::function<void()>& /*enqueue*/) {}
void Graph::replay(const Stream& /*stream*/) const {}

}  // namespace blockscale::test

#endif
