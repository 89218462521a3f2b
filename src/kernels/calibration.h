// The rates that each kernel was measured to have on this GPU. They take the place of the device's in its estimate.
//
// They sway only which kernel runs. How a kernel cuts its work, and so its bits, always follow the device's own rates.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>

#include "base/json.h"
#include "kernels/kernel.h"

namespace blockscale {

// The problems for which the same kernels compete. A grouped GEMM counts as a layer, whose cost model it shares.
struct Contest {
  bool dense;
  Format format;
  InputQuant input_quant;

  static Contest of(const Problem& problem);
  auto operator<=>(const Contest&) const = default;
};

struct TimedProblem {
  Problem problem;
  const Kernel* kernel;
  double us;
};

class Calibration {
 public:
  // Fits the rates of each kernel that was timed, starting from the device's. The times are one contest's.
  void fit(std::span<const TimedProblem> times, const Device& device);

  // Null if that kernel was not timed for such problems. FP16 goes by BF16, and a kernel that only rounds quantized
  // activations goes by its times without.
  const CostRates* rates_of(const Kernel& kernel, const Problem& problem) const;

  Json to_json() const;
  // Nothing if any of it is damaged.
  static std::optional<Calibration> from_json(const Json& rows, const Device& device);

 private:
  std::map<Contest, std::map<std::string, CostRates>> rates_;
};

// No time of this machine then sways a choice on that device.
Device without_calibration(Device device);

// The one that holds for the device. It is empty on one whose cost models were fitted, and before its first use.
const Calibration& calibration_of(const Device& device);

// A device's record lies beside that of its first-use test, and is read once in a process. It is null if it is absent
// or damaged. Otherwise it has `rates`, and whatever else record_timings() was given.
const Json& recorded_timings(const Device& device);
// It holds for this process even if it cannot be written, which is then an error.
void record_timings(const Device& device, Json record);
// For one that waited while another process wrote it.
void read_timings_again(const Device& device);

}  // namespace blockscale
