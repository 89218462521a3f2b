// Levenberg-Marquardt, on the logarithms of both the constants and the times.
#include "fit/fit.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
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
struct Contest {
  const Device* device;
  std::span<const Sample> samples;
  std::vector<const Kernel*> kernels;

  std::vector<double> estimates_us(const sm90::Costs& costs) const {
    Device tuned = *device;
    std::vector<double> estimates;
    for (size_t i = 0; i < samples.size(); ++i) {
      tuned.tuning = {&costs, samples[i].cut.tile_slots, samples[i].cut.cluster_ctas};
      estimates.push_back(kernels[i]->estimate_us(samples[i].problem, tuned));
    }
    return estimates;
  }
};

std::vector<Contest> contests_of(std::span<const Run> runs) {
  std::vector<Contest> contests;
  for (const Run& run : runs) {
    for (auto first = run.samples.begin(); first != run.samples.end();) {
      const Json problem = to_json(first->problem);
      const auto end =
          std::find_if(first, run.samples.end(), [&](const Sample& one) { return to_json(one.problem) != problem; });
      Contest& contest = contests.emplace_back(Contest{&run.device, {first, end}});
      for (; first != end; ++first)
        contest.kernels.push_back(supported_kernels(first->problem, run.device, first->kernel).front());
    }
  }
  return contests;
}

sm90::Costs costs_at(const Vector& logs) {
  auto values = std::bit_cast<Vector>(sm90::Costs{});
  for (size_t i = 0; i < kCount; ++i) values[i] *= std::exp(logs[i]);
  return std::bit_cast<sm90::Costs>(values);
}

// Selection compares the kernels of one problem, so an error that they share counts little, and so does that of one
// which is far behind. A weak pull towards the start keeps a constant in place if no sample bears on it.
std::vector<double> residuals_at(std::span<const Contest> contests, const Vector& logs) {
  constexpr double kSharedErrorForgiven = 0.6;
  constexpr double kPull = 0.05;
  const sm90::Costs costs = costs_at(logs);
  std::vector<double> residuals;
  for (const Contest& contest : contests) {
    const double least_us = std::ranges::min(contest.samples, {}, &Sample::us).us;
    const auto weight = [&](size_t i) { return std::pow(least_us / contest.samples[i].us, 2); };
    std::vector<double> errors = contest.estimates_us(costs);
    double sum = 0;
    double weights = 0;
    for (size_t i = 0; i < errors.size(); ++i) {
      errors[i] = std::log(errors[i] / contest.samples[i].us);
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

Vector step_from(std::span<const Contest> contests, const Vector& logs, double damping) {
  constexpr double kNudge = 1e-3;
  const std::vector<double> residuals = residuals_at(contests, logs);
  std::array<std::vector<double>, kCount> slopes;
  for (size_t i = 0; i < kCount; ++i) {
    Vector nudged = logs;
    nudged[i] += kNudge;
    slopes[i] = residuals_at(contests, nudged);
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
  const std::vector<Contest> contests = contests_of(runs);
  const auto loss_at = [&](const Vector& logs) {
    const std::vector<double> residuals = residuals_at(contests, logs);
    return dot(residuals, residuals);
  };
  Vector logs{};
  double damping = 1;
  for (int step = 0; step < kSteps; ++step) {
    const Vector next = step_from(contests, logs, damping);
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

Regret regret_of(const Run& run, const sm90::Costs& costs) {
  Regret regret;
  double log_sum = 0;
  for (const Contest& contest : contests_of({&run, 1})) {
    const std::vector<double> estimates = contest.estimates_us(costs);
    const Sample& chosen = contest.samples[std::ranges::min_element(estimates) - estimates.begin()];
    const Sample& fastest = *std::ranges::min_element(contest.samples, {}, &Sample::us);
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
