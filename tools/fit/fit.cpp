// Levenberg-Marquardt, on the logarithms of both the constants and the times.
#include "fit/fit.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>
#include <regex>

#include "base/error.h"
#include "kernels/registry.h"

namespace blockscale::fit {
namespace {

constexpr size_t kCount = sizeof(sm90::Costs) / sizeof(double);
using Vector = std::array<double, kCount>;
using Matrix = std::array<Vector, kCount>;

// The samples of one problem on one card.
struct Race {
  const Device* device;
  std::span<const Sample> samples;
  std::vector<const Kernel*> kernels;

  std::vector<double> estimates_us(const sm90::Costs& costs) const {
    Device tuned = *device;
    std::vector<double> estimates;
    for (size_t i = 0; i < samples.size(); ++i) {
      tuned.tuning = {&costs, samples[i].cut.tile_slots, samples[i].cut.cluster_ctas, device->tuning.calibration};
      estimates.push_back(estimate_of(*kernels[i], samples[i].problem, tuned).us.value_or(0));
    }
    return estimates;
  }
};

std::vector<Race> races_of(std::span<const Run> runs) {
  std::vector<Race> races;
  for (const Run& run : runs) {
    for (auto first = run.samples.begin(); first != run.samples.end();) {
      const Json problem = to_json(first->problem);
      const auto end =
          std::find_if(first, run.samples.end(), [&](const Sample& one) { return to_json(one.problem) != problem; });
      Race& race = races.emplace_back(Race{&run.device, {first, end}});
      for (; first != end; ++first)
        race.kernels.push_back(supported_kernels(first->problem, run.device, first->kernel).front());
    }
  }
  return races;
}

sm90::Costs costs_at(const Vector& logs) {
  auto values = std::bit_cast<Vector>(sm90::Costs{});
  for (size_t i = 0; i < kCount; ++i) values[i] *= std::exp(logs[i]);
  return std::bit_cast<sm90::Costs>(values);
}

// Selection compares the kernels of one problem, so an error that they share counts little, and so does that of one
// which is far behind. A weak pull towards the start keeps a constant in place if no sample bears on it.
std::vector<double> residuals_at(std::span<const Race> races, const Vector& logs) {
  constexpr double kSharedErrorForgiven = 0.6;
  constexpr double kPull = 0.05;
  const sm90::Costs costs = costs_at(logs);
  std::vector<double> residuals;
  for (const Race& race : races) {
    const double least_us = std::ranges::min(race.samples, {}, &Sample::us).us;
    const auto weight = [&](size_t i) { return std::pow(least_us / race.samples[i].us, 2); };
    std::vector<double> errors = race.estimates_us(costs);
    double sum = 0;
    double weights = 0;
    for (size_t i = 0; i < errors.size(); ++i) {
      errors[i] = std::log(errors[i] / race.samples[i].us);
      sum += weight(i) * errors[i];
      weights += weight(i);
    }
    for (size_t i = 0; i < errors.size(); ++i)
      residuals.push_back(weight(i) * (errors[i] - kSharedErrorForgiven * sum / weights) / std::pow(weights, 0.25));
  }
  for (const double change : logs) residuals.push_back(kPull * change);
  return residuals;
}

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// The matrix is positive definite, so it needs no pivoting.
Vector solve(Matrix matrix, Vector right) {
  for (size_t pivot = 0; pivot < kCount; ++pivot) {
    for (size_t row = 0; row < kCount; ++row) {
      const double factor = row == pivot ? 0 : matrix[row][pivot] / matrix[pivot][pivot];
      for (size_t col = 0; col < kCount; ++col) matrix[row][col] -= factor * matrix[pivot][col];
      right[row] -= factor * right[pivot];
    }
  }
  for (size_t row = 0; row < kCount; ++row) right[row] /= matrix[row][row];
  return right;
}

Vector step_from(std::span<const Race> races, const Vector& logs, double damping) {
  constexpr double kNudge = 1e-3;
  const std::vector<double> residuals = residuals_at(races, logs);
  std::array<std::vector<double>, kCount> slopes;
  for (size_t i = 0; i < kCount; ++i) {
    Vector nudged = logs;
    nudged[i] += kNudge;
    slopes[i] = residuals_at(races, nudged);
    std::ranges::transform(slopes[i], residuals, slopes[i].begin(),
                           [](double a, double b) { return (a - b) / kNudge; });
  }
  Matrix normal{};
  Vector gradient{};
  for (size_t i = 0; i < kCount; ++i) {
    for (size_t j = 0; j < kCount; ++j) normal[i][j] = dot(slopes[i], slopes[j]) + (i == j ? damping : 0);
    gradient[i] = dot(slopes[i], residuals);
  }
  Vector next = solve(normal, gradient);
  std::ranges::transform(logs, next, next.begin(), std::minus{});
  return next;
}

}  // namespace

sm90::Costs fitted_costs(std::span<const Run> runs) {
  constexpr int kSteps = 60;
  const std::vector<Race> races = races_of(runs);
  const auto loss_at = [&](const Vector& logs) {
    const std::vector<double> residuals = residuals_at(races, logs);
    return dot(residuals, residuals);
  };
  Vector logs{};
  double damping = 1;
  for (int step = 0; step < kSteps; ++step) {
    const Vector next = step_from(races, logs, damping);
    const bool is_better = loss_at(next) < loss_at(logs);
    damping *= is_better ? 0.5 : 4;
    if (is_better) logs = next;
  }
  return costs_at(logs);
}

std::string with_values(const std::string& header, const sm90::Costs& costs) {
  const std::regex member(R"(  double \w+ = ([^;]+);)");
  const auto values = std::bit_cast<Vector>(costs);
  const std::vector<std::smatch> members(std::sregex_iterator(header.begin(), header.end(), member), {});
  if (members.size() != kCount)
    fail(Status::kBadFile, "the header has {} constants, but this build {}", members.size(), kCount);
  std::string text;
  auto done = header.begin();
  for (size_t i = 0; i < kCount; ++i) {
    text.append(done, members[i][1].first)
        .append(values[i] < 100 ? fmt::format("{:.3g}", values[i]) : fmt::format("{:.0f}", values[i]));
    done = members[i][1].second;
  }
  return text.append(done, header.end());
}

// A kernel's first sample of a problem is of its own cut.
Calibration calibration_from(const Run& run) {
  std::map<Contest, std::vector<TimedProblem>> times;
  for (const Race& race : races_of({&run, 1})) {
    for (size_t i = 0; i < race.samples.size(); ++i) {
      const Sample& sample = race.samples[i];
      if (i == 0 || race.kernels[i] != race.kernels[i - 1])
        times[Contest::of(sample.problem)].push_back({sample.problem, race.kernels[i], sample.us});
    }
  }
  Calibration calibration;
  for (const auto& [contest, own] : times) calibration.fit(own, run.device);
  return calibration;
}

Regret regret_of(const Run& run, const sm90::Costs& costs) {
  Regret regret;
  double log_sum = 0;
  for (const Race& race : races_of({&run, 1})) {
    const std::vector<double> estimates = race.estimates_us(costs);
    const Sample& chosen = race.samples[std::ranges::min_element(estimates) - estimates.begin()];
    const Sample& fastest = *std::ranges::min_element(race.samples, {}, &Sample::us);
    log_sum += std::log(chosen.us / fastest.us);
    regret.mean = std::exp(log_sum / static_cast<double>(++regret.problems));
    if (chosen.us < regret.worst * fastest.us) continue;
    regret.worst = chosen.us / fastest.us;
    regret.chosen = chosen;
    regret.fastest = fastest;
  }
  return regret;
}

}  // namespace blockscale::fit
