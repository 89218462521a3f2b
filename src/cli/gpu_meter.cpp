// Times calls by replaying a CUDA graph of several, between events.
#include <cuda_runtime_api.h>

#include <chrono>
#include <cmath>
#include <thread>
#include <type_traits>

#include "arch/buffer.h"
#include "arch/cuda.h"
#include "base/math.h"
#include "cli/gpu_probes.h"
#include "cli/meter.h"

namespace blockscale::cli {
namespace {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

Owned<cudaStream_t> make_stream() {
  cudaStream_t stream = nullptr;
  cuda::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, cudaStreamDestroy};
}

Owned<cudaEvent_t> make_event() {
  cudaEvent_t event = nullptr;
  cuda::check(cudaEventCreate(&event), "creating an event");
  return {event, cudaEventDestroy};
}

class GpuMeter final : public Meter {
 public:
  explicit GpuMeter(const Device& device)
      : device_(device), scope_(device.ordinal), stream_(make_stream()), sink_(device, sizeof(uint32_t)) {}

  double median_us(int64_t variants, const Work& work) override {
    constexpr double kShortestGraphUs = 1000;  // Hides the gap between two replays.
    constexpr double kLongestGraphUs = 3000;
    constexpr double kBurstUs = 15000;  // Under a long load the card lowers its clock.
    cuda::check(cudaDeviceSynchronize(), "waiting for the GPU");
    work(0, stream_.get());  // Loads the kernels, outside any capture.
    const double rough_us = std::max(replay_us(1, variants, work, 1).front(), 2.0);
    const auto calls_in = [&](double us) { return static_cast<int64_t>(std::ceil(us / rough_us)); };
    // Calls too long for a whole cycle sweep the cache by themselves.
    const int64_t calls = std::min(round_up(calls_in(kShortestGraphUs), variants), calls_in(kLongestGraphUs));
    const int64_t replays = std::clamp<int64_t>(calls_in(kBurstUs) / calls, 3, 9);
    const double us = median(replay_us(calls, variants, work, replays));
    // The next burst should find the card as idle as this one did.
    const double burst_us = us * static_cast<double>(replays + 1);
    std::this_thread::sleep_for(std::chrono::duration<double, std::micro>(std::min(2 * burst_us, 1e5)));
    return us / static_cast<double>(calls);
  }

  void read(const std::byte* data, int64_t bytes, void* stream) override {
    cuda::check(launch_read_probe(device_, data, bytes, sink_.as<uint32_t>(), stream), "launching the read probe");
  }

  ColdCachePolicy cold_cache_policy() const override {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    cuda::check(cudaMemGetInfo(&free_bytes, &total_bytes), "asking for the GPU's free memory");
    return {.bytes_between_uses = 6 * device_.l2_bytes,
            .least_copies = 4,
            .spare_bytes = static_cast<int64_t>(free_bytes / 3)};
  }

  void fill(std::byte* data, uint8_t value, int64_t bytes) override {
    cuda::check(cudaMemset(data, value, bytes), "filling GPU memory");
  }

 private:
  double measure_flops_per_us() override {
    return multiply_probe_flops(device_) / median_us(1, [&](int64_t, void* stream) {
             cuda::check(launch_multiply_probe(device_, sink_.as<uint32_t>(), stream), "launching the multiply probe");
           });
  }

  Owned<cudaGraphExec_t> capture(int64_t calls, int64_t variants, const Work& work) {
    cuda::check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal), "starting a graph capture");
    cudaGraph_t captured = nullptr;
    try {
      for (int64_t call = calls; call-- > 0;) work(call % variants, stream_.get());
    } catch (...) {
      if (cudaStreamEndCapture(stream_.get(), &captured) == cudaSuccess) cudaGraphDestroy(captured);
      throw;
    }
    cuda::check(cudaStreamEndCapture(stream_.get(), &captured), "capturing a graph");
    const Owned<cudaGraph_t> graph(captured, cudaGraphDestroy);
    cudaGraphExec_t executable = nullptr;
    cuda::check(cudaGraphInstantiate(&executable, graph.get(), 0), "instantiating a graph");
    return {executable, cudaGraphExecDestroy};
  }

  // The time of each replay, after one to warm up.
  std::vector<double> replay_us(int64_t calls, int64_t variants, const Work& work, int64_t replays) {
    const Owned<cudaGraphExec_t> graph = capture(calls, variants, work);
    std::vector<Owned<cudaEvent_t>> ends;
    for (int64_t replay = 0; replay <= replays; ++replay) ends.push_back(make_event());
    for (const Owned<cudaEvent_t>& end : ends) {
      cuda::check(cudaGraphLaunch(graph.get(), stream_.get()), "replaying a graph");
      cuda::check(cudaEventRecord(end.get(), stream_.get()), "recording an event");
    }
    cuda::check(cudaStreamSynchronize(stream_.get()), "running the timed calls");
    std::vector<double> times;
    for (int64_t replay = 0; replay < replays; ++replay) {
      float milliseconds = 0;
      cuda::check(cudaEventElapsedTime(&milliseconds, ends[replay].get(), ends[replay + 1].get()), "reading an event");
      times.push_back(1e3 * milliseconds);
    }
    return times;
  }

  Device device_;
  cuda::DeviceScope scope_;
  Owned<cudaStream_t> stream_;
  Buffer sink_;
};

}  // namespace

std::unique_ptr<Meter> make_gpu_meter(const Device& device) { return std::make_unique<GpuMeter>(device); }

}  // namespace blockscale::cli
