#include "kernels/calibration.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <iterator>
#include <mutex>

#include "base/atomic_file.h"
#include "base/error.h"
#include "base/names.h"
#include "kernels/first_use.h"
#include "kernels/registry.h"

namespace blockscale {
namespace {

constexpr std::array kFittedRates{std::pair{"sm_cycles_per_us", &CostRates::sm_cycles_per_us},
                                  std::pair{"dram_bytes_per_us", &CostRates::dram_bytes_per_us},
                                  std::pair{"launch_us", &CostRates::launch_us}};
using Octaves = std::array<double, kFittedRates.size()>;  // How far each rate lies from the device's.
constexpr double kMostOctaves = 6;

std::string timed_name(std::string_view kernel) {
  constexpr std::string_view kF16 = "_f16_";
  if (kernel.ends_with(kPatchedSuffix)) kernel.remove_suffix(kPatchedSuffix.size());
  std::string name(kernel);
  const size_t at = name.find(kF16);
  return at == std::string::npos ? name : name.replace(at, kF16.size(), "_bf16_");
}

CostRates moved(CostRates rates, const Octaves& octaves) {
  for (size_t i = 0; i < octaves.size(); ++i) rates.*kFittedRates[i].second *= std::exp2(octaves[i]);
  return rates;
}

// Least squares on the logarithms of the times. One that is far behind its problem's best counts little, since it is
// not chosen there. A weak pull keeps a rate in place if no time bears on it.
class KernelFit {
 public:
  KernelFit(const Kernel& kernel, std::span<const TimedProblem> times, const Device& device)
      : kernel_(kernel), device_(device), start_(device.rates) {
    const auto shape = [](const Problem& of) { return std::tie(of.m, of.n, of.k, of.groups, of.top_k); };
    for (const TimedProblem& own : times) {
      if (own.kernel != &kernel) continue;
      double least_us = own.us;
      for (const TimedProblem& other : times) {
        if (shape(other.problem) == shape(own.problem)) least_us = std::min(least_us, other.us);
      }
      samples_.emplace_back(&own, least_us / own.us);
    }
  }

  // The slower of two rates hides the other, so the loss has flat regions, and the first grid is a wide one.
  CostRates best() {
    constexpr int kGrids = 12;
    Octaves octaves = best_near({}, 1, 3);
    for (int grid = 1; grid < kGrids; ++grid) octaves = best_near(octaves, std::exp2(-0.5 * grid), 1);
    return moved(start_, octaves);
  }

 private:
  Octaves best_near(const Octaves& centre, double step, int reach) {
    const int side = 2 * reach + 1;
    std::pair best{loss(centre), centre};
    for (int point = 0; point < side * side * side; ++point) {
      Octaves octaves = centre;
      for (int i = 0, rest = point; i < std::ssize(octaves); ++i, rest /= side)
        octaves[i] += step * (rest % side - reach);
      best = std::min(best, {loss(octaves), octaves});
    }
    return best.second;
  }

  double loss(const Octaves& octaves) {
    constexpr double kPull = 1e-3;
    device_.rates = moved(start_, octaves);
    double sum = 0;
    for (const auto& [timed, weight] : samples_)
      sum += std::pow(weight * std::log2(kernel_.estimate_us(timed->problem, device_) / timed->us), 2);
    for (const double distance : octaves) sum += kPull * distance * distance;
    return sum;
  }

  const Kernel& kernel_;
  Device device_;
  CostRates start_;
  std::vector<std::pair<const TimedProblem*, double>> samples_;
};

template <class Enum, size_t kCount>
std::optional<Enum> named(const Json& name, const std::array<Enum, kCount>& values) {
  return name.string() != nullptr ? find_named(values, *name.string()) : std::nullopt;
}

struct Timings {
  Json record;
  Calibration calibration;
};

const Calibration kNoCalibration;

std::filesystem::path record_path(const Device& device) {
  std::filesystem::path path = first_use_record_path(device);
  return path.empty() ? path : path.replace_extension(".json");
}

Timings timings_in(Json record, const Device& device) {
  std::optional<Calibration> calibration = Calibration::from_json(record["rates"], device);
  if (!calibration || record["for"] != Json(first_use_identity(device))) return {};
  return {std::move(record), std::move(*calibration)};
}

Timings read_timings(const Device& device) {
  std::ifstream file(record_path(device));
  try {
    return timings_in(Json::parse(std::string(std::istreambuf_iterator(file), {}), "the record"), device);
  } catch (const Error&) {
    return {};  // It is only a cache.
  }
}

// Earlier timings stay in memory, since other threads may still be reading them.
const Timings& known_timings(const Device& device, std::optional<Timings> newer = {}) {
  static std::mutex mutex;
  static auto* const known = new std::multimap<int, Timings>;  // Plans may outlive the destructors of statics.
  const std::scoped_lock lock(mutex);
  if (newer || !known->contains(device.ordinal))
    known->emplace(device.ordinal, newer ? std::move(*newer) : read_timings(device));
  return std::prev(known->upper_bound(device.ordinal))->second;
}

}  // namespace

Contest Contest::of(const Problem& problem) {
  const InputQuant quant = problem.input_quant;
  return {problem.op == Op::kGemm, problem.format, quant == InputQuant::kNvfp4Static ? InputQuant::kNvfp4 : quant};
}

void Calibration::fit(std::span<const TimedProblem> times, const Device& device) {
  if (times.empty()) return;
  std::map<std::string, CostRates> rates;
  for (const TimedProblem& timed : times) {
    const auto [entry, is_new] = rates.try_emplace(timed_name(timed.kernel->name));
    if (is_new) entry->second = KernelFit(*timed.kernel, times, device).best();
  }
  rates_[Contest::of(times.front().problem)] = std::move(rates);
}

const CostRates* Calibration::rates_of(const Kernel& kernel, const Problem& problem) const {
  Contest own = Contest::of(problem);
  if (kernel.needs.input_quant.contains(InputQuant::kAsGiven)) own.input_quant = InputQuant::kAsGiven;
  const auto contest = rates_.find(own);
  if (contest == rates_.end() || !has_packed_weights(problem.op)) return nullptr;
  const auto found = contest->second.find(timed_name(kernel.name));
  return found != contest->second.end() ? &found->second : nullptr;
}

Json Calibration::to_json() const {
  Json::Array rows;
  for (const auto& [contest, kernels] : rates_) {
    for (const auto& [kernel, rates] : kernels) {
      Json::Object row{{"kernel", kernel},
                       {"dense", contest.dense},
                       {"format", name_of(contest.format)},
                       {"activations", name_of(contest.input_quant)}};
      for (const auto& [name, rate] : kFittedRates) row.emplace_back(name, rates.*rate);
      rows.emplace_back(std::move(row));
    }
  }
  return rows;
}

std::optional<Calibration> Calibration::from_json(const Json& rows, const Device& device) {
  if (rows.array() == nullptr) return std::nullopt;
  Calibration calibration;
  for (const Json& row : *rows.array()) {
    const std::optional<Format> format = named(row["format"], kWeightFormats);
    const std::optional<InputQuant> input_quant = named(row["activations"], kInputQuants);
    const std::string* const kernel = row["kernel"].string();
    const bool* const dense = row["dense"].boolean();
    if (!format || !input_quant || kernel == nullptr || dense == nullptr) return std::nullopt;
    CostRates& rates = calibration.rates_[{*dense, *format, *input_quant}][*kernel] = device.rates;
    for (const auto& [name, rate] : kFittedRates) {
      rates.*rate = row[name].number().value_or(0);
      const bool is_plausible = std::abs(std::log2(rates.*rate / device.rates.*rate)) <= kMostOctaves;
      if (!is_plausible) return std::nullopt;
    }
  }
  return calibration;
}

Device without_calibration(Device device) {
  device.tuning.calibration = &kNoCalibration;
  return device;
}

const Calibration& calibration_of(const Device& device) {
  if (device.tuning.calibration != nullptr) return *device.tuning.calibration;
  if (device.is_cpu() || device.is_nominal() || device.rates.fitted) return kNoCalibration;
  return known_timings(device).calibration;
}

const Json& recorded_timings(const Device& device) { return known_timings(device).record; }

void read_timings_again(const Device& device) { known_timings(device, read_timings(device)); }

void record_timings(const Device& device, Json record) {
  record.set("for", first_use_identity(device));
  const std::string text = record.dump();
  known_timings(device, timings_in(std::move(record), device));
  write_file(record_path(device), text);
}

}  // namespace blockscale
