// One case's seeded data, ready to go through any kernel that can take it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "harness/case.h"
#include "harness/timer.h"
#include "kernels/kernel.h"

namespace blockscale {

class Cublas;

// Where and how kernels are run.
struct RunSettings {
  Device device;
  Timer& timer;
  std::optional<Repeats> repeats;  // Without them a kernel is only checked.
};

// What no kernel can avoid.
struct Cost {
  int64_t bytes = 0;  // Read or written.
  double flops = 0;   // Of matrix products.
};

struct Outcome {
  Timing timing;
  double rel_error = 0;
  double tolerance = 0;

  bool matches() const { return rel_error <= tolerance; }
};

class Workload {
 public:
  Workload() = default;
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;
  virtual ~Workload() = default;

  virtual Cost cost() const = 0;
  virtual Outcome measure(const Kernel& kernel) = 0;
  // The same product on dequantized operands. Only for GEMMs.
  virtual Outcome measure_cublas(Cublas& cublas);

  // Turns to another case, if that saves packing its weights again.
  virtual bool reuse_for(const Case& /*point*/) { return false; }
  // Of a layer.
  virtual std::optional<double> experts_in_use() const { return std::nullopt; }
};

// Both arguments must outlive it.
std::unique_ptr<Workload> make_workload(const Case& point, const RunSettings& settings);

// Each is in a file of its own.
std::unique_ptr<Workload> make_gemm_workload(const Case& point, const RunSettings& settings);
std::unique_ptr<Workload> make_moe_workload(const Case& point, const RunSettings& settings);
std::unique_ptr<Workload> make_route_workload(const Case& point, const RunSettings& settings);
std::unique_ptr<Workload> make_quantize_workload(const Case& point, const RunSettings& settings);
std::unique_ptr<Workload> make_dequantize_workload(const Case& point, const RunSettings& settings);
std::unique_ptr<Workload> make_norm_workload(const Case& point, const RunSettings& settings);

}  // namespace blockscale
