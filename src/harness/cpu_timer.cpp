// This file is compiled with -ffp-contract=fast, so that the probe's multiply and add are one instruction.
#include <sched.h>

#include <chrono>
#include <cstring>
#include <fstream>
#include <set>
#include <string>

#include "base/math.h"
#include "base/parallel.h"
#include "harness/timer.h"

namespace blockscale {
namespace {

constexpr int64_t kLineBytes = 64;
constexpr int kChains = 12;  // Enough independent sums to fill two pipelines, and few enough for 16 registers.
constexpr int64_t kSteps = 100'000;

// Keeps a result, and so the work behind it, from being optimised away.
[[gnu::always_inline]] inline void keep(const void* result) { asm volatile("" : : "r"(result) : "memory"); }

// Several streams at once keep more lines in flight than one does.
void read_lines(const std::byte* data, int64_t bytes) {
  constexpr int64_t kStreams = 4;
  const int64_t stream_bytes = bytes / (kStreams * kLineBytes) * kLineBytes;
  uint8_t sum = 0;
  for (int64_t offset = 0; offset < stream_bytes; offset += kLineBytes) {
    for (int64_t stream = 0; stream < kStreams; ++stream)
      sum ^= static_cast<uint8_t>(data[stream * stream_bytes + offset]);
  }
  const uint8_t result = sum;
  keep(&result);
}

// Returns the operations done.
template <int kLanes>
[[gnu::always_inline]] inline double multiply_add() {
  using Floats [[gnu::vector_size(sizeof(float) * kLanes)]] = float;
  Floats sums[kChains];
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = Floats{} + static_cast<float>(chain);
  for (int64_t step = 0; step < kSteps; ++step) {
#pragma GCC unroll kChains
    for (Floats& sum : sums) sum = sum * -0.99999F + 0.3F;
  }
  Floats total{};
#pragma GCC unroll kChains
  for (const Floats& sum : sums) total += sum;
  keep(&total);
  return 2.0 * kLanes * kChains * kSteps;
}

// The same for an instruction that adds kProducts products to each of kLanes sums.
#define BLOCKSCALE_DOT_PROBE(kLanes, kProducts, instruction, place)                                                    \
  using Words [[gnu::vector_size(sizeof(uint32_t) * (kLanes))]] = uint32_t;                                            \
  const Words operand = Words{} + 0x3F9B3F6DU;                                                                         \
  Words sums[kChains] = {};                                                                                            \
  for (int64_t step = 0; step < kSteps; ++step) {                                                                      \
    _Pragma("GCC unroll kChains") for (Words& sum : sums) asm volatile(instruction : "+" place(sum) : place(operand)); \
  }                                                                                                                    \
  return 2.0 * (kLanes) * (kProducts) * kChains * kSteps

using Probe = double (*)();

#if defined(__x86_64__)
[[gnu::target("avx512f")]] double multiply_add_avx512() { return multiply_add<16>(); }
[[gnu::target("avx2,fma")]] double multiply_add_avx2() { return multiply_add<8>(); }
[[gnu::target("avx512f")]] double dot_bf16() { BLOCKSCALE_DOT_PROBE(16, 2, "vdpbf16ps %1, %1, %0", "v"); }
[[gnu::target("avx512f")]] double dot_vnni() { BLOCKSCALE_DOT_PROBE(16, 4, "vpdpbusd %1, %1, %0", "v"); }
[[gnu::target("avx2")]] double dot_avx2() { BLOCKSCALE_DOT_PROBE(8, 4, "vpmaddubsw %1, %0, %0", "x"); }
#elif defined(__aarch64__)
[[gnu::target("arch=armv8.2-a+dotprod")]] double dot_neon() {
  BLOCKSCALE_DOT_PROBE(4, 4, "sdot %0.4s, %1.16b, %1.16b", "w");
}
#endif

// The candidates for this CPU's fastest way to multiply such activations.
std::vector<Probe> probes_for([[maybe_unused]] EnumSet<Feature> features, [[maybe_unused]] DType dtype,
                              InputQuant input_quant) {
  [[maybe_unused]] const bool int8 = input_quant == InputQuant::kInt8;
  std::vector<Probe> probes{[] { return multiply_add<4>(); }};
#if defined(__x86_64__)
  if (features.contains(Feature::kAvx2)) probes = {int8 ? dot_avx2 : multiply_add_avx2};
  if (!int8 && features.contains(Feature::kAvx512)) probes = {multiply_add_avx512};
  if (!int8 && dtype == DType::kBf16 && features.contains(Feature::kAvx512Bf16)) probes.push_back(dot_bf16);
  if (int8 && features.contains(Feature::kAvx512Vnni)) probes = {dot_vnni};
#elif defined(__aarch64__)
  if (int8 && features.contains(Feature::kNeonDot)) probes = {dot_neon};
#endif
  return probes;
}

// The L3 caches of the cores that this process may run on. In a virtual machine sysconf gives the whole socket's.
int64_t reachable_l3_bytes() {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::set<std::string> caches;
  int64_t bytes = 0;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const std::string folder = "/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/cache/index3/";
    std::string sharers;
    int64_t kib = 0;
    std::ifstream(folder + "shared_cpu_list") >> sharers;
    std::ifstream(folder + "size") >> kib;
    if (caches.insert(sharers).second) bytes += kib << 10;
  }
  return bytes;
}

double time_call_us(const TimedCall& work, int64_t index) {
  const auto start = std::chrono::steady_clock::now();
  work(index, nullptr);
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

class CpuTimer final : public Timer {
 public:
  CpuTimer(const Device& device, DType dtype, InputQuant input_quant)
      : probes_(probes_for(device.features, dtype, input_quant)), threads_(device.cores) {}

  Timing time(int64_t variants, const TimedCall& work, const Repeats& repeats) override {
    constexpr double kBurstUs = 2e5;
    constexpr double kLongCallUs = 2e6;  // One such call is its own average.
    const double first_us = time_call_us(work, 0);
    const bool asked = repeats.warmups || repeats.calls || repeats.burst_us || repeats.least_calls > 1;
    if (first_us > kLongCallUs && !asked) return summarize({first_us}, 1);
    const double fitting = repeats.burst_us ? std::min(*repeats.burst_us / first_us, double{kMaxTimedCalls})
                                            : std::clamp(kBurstUs / first_us, 3.0, 200.0);
    const int64_t calls = repeats.calls.value_or(std::max(static_cast<int64_t>(fitting), repeats.least_calls));
    for (int64_t call = calls + repeats.warmups.value_or(0); call-- > calls;) work(call % variants, nullptr);
    std::vector<double> samples;
    double spent_us = 0;
    for (int64_t call = calls; call-- > 0;) {
      // On a busy machine the first call can be far quicker than the rest, so a burst that runs long skips to its end.
      if (!asked && spent_us > 2 * kBurstUs && samples.size() >= 2) call = 0;
      spent_us += samples.emplace_back(time_call_us(work, call % variants));
    }
    return summarize(samples, std::ssize(samples));
  }

  void read(const std::byte* data, int64_t bytes, void* /*stream*/) override {
    const int64_t share = round_up(ceil_div(bytes, 4 * threads_), kLineBytes);
    parallel_for(ceil_div(bytes, share),
                 [&](int64_t task, int) { read_lines(data + task * share, std::min(share, bytes - task * share)); });
  }

  ColdCachePolicy cold_cache_policy() const override {
    static const int64_t cache_bytes = std::max<int64_t>(reachable_l3_bytes(), 32 << 20);
    return {.bytes_between_uses = 4 * cache_bytes, .least_copies = 1, .spare_bytes = 8 * cache_bytes};
  }

  void fill(std::byte* data, uint8_t value, int64_t bytes) override { std::memset(data, value, bytes); }

 private:
  double measure_flops_per_us(const MmaProbe* /*probe*/) override {
    const int64_t tasks = 8 * threads_;
    double fastest = 0;
    for (const Probe probe : probes_) {
      // The best call, since other processes can only slow it, and a kernel should never seem to beat its floor.
      const TimedCall work = [&](int64_t, void*) { parallel_for(tasks, [&](int64_t, int) { probe(); }); };
      const double us = time(1, work, {.least_calls = 20}).min_us;
      fastest = std::max(fastest, static_cast<double>(tasks) * probe() / us);
    }
    return fastest;
  }

  std::vector<Probe> probes_;
  int64_t threads_;
};

}  // namespace

std::unique_ptr<Timer> make_cpu_timer(const Device& device, DType dtype, InputQuant input_quant) {
  return std::make_unique<CpuTimer>(device, dtype, input_quant);
}

}  // namespace blockscale
