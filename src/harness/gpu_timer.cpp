// Times calls by replaying a CUDA graph of several, between events.
#include <cuda_runtime_api.h>

#include <chrono>
#include <cmath>
#include <thread>
#include <type_traits>

#include "arch/buffer.h"
#include "arch/cuda.h"
#include "base/math.h"
#include "harness/gpu_probes.h"
#include "harness/timer.h"
#include "kernels/kernel.h"

namespace blockscale {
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

class GpuTimer final : public Timer {
 public:
  explicit GpuTimer(const Device& device)
      : device_(device), scope_(device.ordinal), stream_(make_stream()), sink_(device, sizeof(uint32_t)) {}

  Timing time(int64_t variants, const TimedCall& work, const Repeats& repeats) override {
    constexpr double kShortestGraphUs = 1000;  // Hides the gap between two replays.
    constexpr double kLongestGraphUs = 3000;
    constexpr double kBurstUs = 15000;  // Under a long load the card lowers its clock.
    cuda::check(cudaDeviceSynchronize(), "waiting for the GPU");
    work(0, stream_.get());  // Loads the kernels, outside any capture.
    const double rough_us = std::max(replay_us(1, variants, work, 1, 1).front(), 2.0);
    const auto calls_in = [&](double us) { return static_cast<int64_t>(std::ceil(us / rough_us)); };
    // Calls too long for a whole cycle sweep the cache by themselves.
    const int64_t calls = std::min(round_up(calls_in(kShortestGraphUs), variants), calls_in(kLongestGraphUs));
    int64_t replays = repeats.burst_us ? ceil_div(std::min(calls_in(*repeats.burst_us), kMaxTimedCalls), calls)
                                       : std::clamp<int64_t>(calls_in(kBurstUs) / calls, 3, 9);
    replays = std::max(replays, ceil_div(repeats.least_calls, calls));
    // Whole graphs, since a shorter one would find its memory in the cache; and three, to have a spread.
    if (repeats.calls) replays = std::max(ceil_div(*repeats.calls, calls), std::min<int64_t>(*repeats.calls, 3));
    const int64_t warmups = std::max<int64_t>(ceil_div(repeats.warmups.value_or(0), calls), 1);
    std::vector<double> samples = replay_us(calls, variants, work, warmups, replays);
    for (double& us : samples) us /= static_cast<double>(calls);
    const Timing timing = summarize(samples, calls * replays);
    // The next burst should find the card as idle as this one did.
    const double burst_us = timing.median_us * static_cast<double>(calls * (warmups + replays));
    std::this_thread::sleep_for(std::chrono::duration<double, std::micro>(std::min(2 * burst_us, 1e5)));
    return timing;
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
  double measure_flops_per_us(const MmaProbe* probe) override {
    constexpr int kRounds = 1024;
    if (probe != nullptr) {
      return probe->round_flops * kRounds * device_.cores / median_us(1, [&](int64_t, void* stream) {
               cuda::check(probe->launch(kRounds, device_, stream), "launching an MMA's probe");
             });
    }
    return multiply_probe_flops(device_) / median_us(1, [&](int64_t, void* stream) {
             cuda::check(launch_multiply_probe(device_, sink_.as<uint32_t>(), stream), "launching the multiply probe");
           });
  }

  Owned<cudaGraphExec_t> capture(int64_t calls, int64_t variants, const TimedCall& work) {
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

  // The time of each replay, after at least one to warm up.
  std::vector<double> replay_us(int64_t calls, int64_t variants, const TimedCall& work, int64_t warmups,
                                int64_t replays) {
    const Owned<cudaGraphExec_t> graph = capture(calls, variants, work);
    std::vector<Owned<cudaEvent_t>> ends;
    for (int64_t replay = 0; replay <= replays; ++replay) ends.push_back(make_event());
    const auto launch = [&] { cuda::check(cudaGraphLaunch(graph.get(), stream_.get()), "replaying a graph"); };
    for (int64_t warmup = 1; warmup < warmups; ++warmup) launch();
    for (const Owned<cudaEvent_t>& end : ends) {
      launch();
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

std::unique_ptr<Timer> make_gpu_timer(const Device& device) { return std::make_unique<GpuTimer>(device); }

}  // namespace blockscale
