#include "harness/calibrating.h"

#include <algorithm>
#include <map>

#include "harness/quick_timer.h"
#include "harness/this_build.h"
#include "kernels/calibration.h"
#include "kernels/first_use.h"
#include "kernels/ranking.h"
#include "kernels/registry.h"

namespace blockscale {
namespace {

// Those that only round quantized activations are timed without.
std::vector<const Kernel*> timed_kernels(const Problem& problem, const Device& gpu) {
  std::vector<const Kernel*> kernels;
  for (const Verdict& verdict : select(problem, gpu).verdicts) {
    if (!verdict.supported() || verdict.kernel->estimate_us == nullptr) continue;
    const bool takes_as_given = verdict.kernel->needs.input_quant.contains(InputQuant::kAsGiven);
    if (takes_as_given == (problem.input_quant == InputQuant::kAsGiven)) kernels.push_back(verdict.kernel);
  }
  return kernels;
}

// The others' outputs are checked against this one's, which has run on hardware.
const Kernel& trusted_kernel(const Problem& problem, const Device& gpu) {
  std::vector<const Kernel*> kernels = supported_kernels(problem, gpu);
  std::erase_if(kernels, [&](const Kernel* kernel) { return needs_first_use_test(*kernel, gpu); });
  return fastest(kernels, problem, gpu);
}

// They are of real models' sizes, and smaller on a small GPU.
std::vector<Problem> contest_problems(Problem problem, const Device& gpu) {
  const int64_t hidden = round_up(std::min(64 * gpu.cores, 2560), 128);
  std::vector<Problem> problems;
  const auto add = [&](int64_t m, int64_t n, int64_t k) {
    std::tie(problem.m, problem.n, problem.k) = std::tie(m, n, k);
    problems.push_back(problem);
  };
  if (problem.op == Op::kGemm) {
    for (const int64_t m : {1, 16, 64, 256, 2048}) add(std::min(m, hidden), 2 * hidden, 2 * hidden);
    for (const int64_t m : {8, 128}) add(m, 8 * hidden, hidden);
    return problems;
  }
  problem.groups = std::min(2 * gpu.cores, 32);
  problem.top_k = ceil_div(problem.groups, 8);
  for (const int64_t tokens : {1, 4, 16, 128, 512, 2048}) {
    if (tokens <= hidden) add(tokens, hidden / 2, hidden);
  }
  return problems;
}

class Calibrator {
 public:
  Calibrator(const Device& gpu, std::span<const Problem> problems)
      : gpu_(gpu),
        policy_(timer_->cold_cache_policy()),
        memory_(gpu, round_up(std::min(policy_.bytes_between_uses, policy_.spare_bytes / 2), kBufferAlignment)),
        quick_(gpu, *timer_, problems, std::min(kMostSpareBytes, policy_.spare_bytes)) {
    timer_->fill(memory_.data(), kPoison, memory_.bytes());
    floors_ = Json::Object{{"dram_gb_per_s", steady_bytes_per_us() / 1e3}, {"tflops", measure_tflops(problems)}};
  }

  void run(std::span<const Problem> contest) {
    const std::vector<TimedProblem> times = measure(contest);
    steady_bytes_per_us();
    calibration_.fit(times, gpu_);
    for (const auto& [problem, kernel, us] : times) {
      times_.emplace_back(Json::Object{{"kernel", kernel->name},
                                       {"operation", name_of(problem.op)},
                                       {"m", problem.m},
                                       {"n", problem.n},
                                       {"k", problem.k},
                                       {"experts", problem.groups},
                                       {"top_k", problem.top_k},
                                       {"us", std::round(100 * us) / 100}});
    }
  }

  Json record() const {
    return Json::Object{{"floors", floors_}, {"times", times_}, {"rates", calibration_.to_json()}};
  }

 private:
  static constexpr int64_t kMostSpareBytes = int64_t{2} << 30;

  // Another process's turns on the GPU lengthen some of the reads. So may a clock that is still rising, at first.
  double steady_bytes_per_us() {
    constexpr int kTries = 3;
    constexpr double kMostSpread = 0.1;
    for (int tries = 0; tries < kTries; ++tries) {
      const Timing timing =
          timer_->time(1, [&](int64_t, void* stream) { timer_->read(memory_.data(), memory_.bytes(), stream); },
                       {.burst_us = 20000});
      if (timing.spread <= kMostSpread && timing.median_us <= (1 + kMostSpread) * timing.min_us)
        return static_cast<double>(memory_.bytes()) / timing.median_us;
    }
    fail(Status::kUnsupported, "the GPU was busy with other work");
  }

  // For each kind of operand that the GPU has MMAs of its own for.
  Json measure_tflops(std::span<const Problem> problems) {
    std::map<std::string_view, const MmaProbe*> probes{{name_of(DType::kBf16), nullptr}};
    for (const Problem& problem : problems) {
      if (const MmaProbe* const probe = problem.m == 1 ? probe_for(problem, gpu_) : nullptr)
        probes[probe->operands] = probe;
    }
    Json::Object rates;
    for (const auto& [operands, probe] : probes) rates.emplace_back(operands, timer_->flops_per_us(probe) / 1e6);
    return rates;
  }

  double time_us(const Kernel& kernel) {
    try {
      return quick_.time(kernel).min_us;
    } catch (const Error& error) {
      const bool is_fault = error.status() == Status::kInternal || error.status() == Status::kCuda;
      if (is_fault && needs_first_use_test(kernel, gpu_)) throw KernelFailure(error, kernel.name);
      throw;
    }
  }

  // A kernel that is far behind the best, and further than at the size before, is spared the larger ones.
  std::vector<TimedProblem> measure(std::span<const Problem> contest) {
    constexpr double kHopeless = 3;
    std::vector<TimedProblem> times;
    std::map<const Kernel*, std::array<double, 2>> slowdowns;  // They are of the last two sizes.
    for (const Problem& problem : contest) {
      if (!times.empty() && problem.m < times.back().problem.m) slowdowns.clear();
      const size_t first = times.size();
      quick_.start(problem);
      const Kernel& trusted = trusted_kernel(problem, gpu_);
      const double trusted_us = time_us(trusted);
      for (const Kernel* kernel : timed_kernels(problem, gpu_)) {
        const auto [before, last] = slowdowns[kernel];
        if (before == 0 || last <= std::max(before, kHopeless))
          times.push_back({problem, kernel, kernel == &trusted ? trusted_us : time_us(*kernel)});
      }
      const std::span own = std::span(times).subspan(first);
      for (const TimedProblem& timed : own) {
        auto& [before, last] = slowdowns[timed.kernel];
        before = std::exchange(last, timed.us / std::ranges::min(own, {}, &TimedProblem::us).us);
      }
    }
    return times;
  }

  const Device& gpu_;
  std::unique_ptr<Timer> timer_ = make_timer(gpu_);
  ColdCachePolicy policy_;
  Buffer memory_;
  QuickTimer quick_;
  Json floors_;
  Json::Array times_;
  Calibration calibration_;
};

}  // namespace

std::vector<std::vector<Problem>> calibration_problems(const Device& gpu) {
  std::vector<std::vector<Problem>> contests;
  for (const Format format : kWeightFormats) {
    for (const InputQuant input_quant : kInputQuants) {
      for (const Op op : {Op::kMoe, Op::kGemm}) {
        std::vector<Problem> problems = contest_problems({.op = op, .format = format, .input_quant = input_quant}, gpu);
        const bool is_own_contest = Contest::of(problems.front()).input_quant == input_quant;
        if (is_own_contest && suits(input_quant, format) && !timed_kernels(problems.front(), gpu).empty())
          contests.push_back(std::move(problems));
      }
    }
  }
  return contests;
}

void calibrate(const Device& gpu, const std::function<void(const Json&)>& keep) {
  const std::vector<std::vector<Problem>> contests = calibration_problems(gpu);
  std::vector<Problem> all;
  for (const std::vector<Problem>& contest : contests) all.insert(all.end(), contest.begin(), contest.end());
  Calibrator calibrator(gpu, all);
  for (const std::vector<Problem>& contest : contests) {
    calibrator.run(contest);
    keep(calibrator.record());
  }
}

}  // namespace blockscale
