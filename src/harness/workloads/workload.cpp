#include "harness/workloads/workload.h"

#include <unistd.h>

#include "base/error.h"
#include "base/text.h"

namespace blockscale {
namespace {

// Past the machine's memory the process would be killed, not told.
void check_host_memory(const Case& point) {
  constexpr double kHostCopies = 3;  // The seeded data, what is sent to the device, and what comes back.
  const Problem& problem = point.problem;
  const auto value_bytes = static_cast<double>(dtype_bytes(problem.dtype));
  const double weight_bytes = info_of(problem.format).bits() / 8.0 * (problem.op == Op::kMoe ? problem.groups : 1);
  double bytes = 0;
  for (const auto [m, n, k] : point.products()) {
    const int64_t row_values = problem.op == Op::kRoute ? problem.groups : n + k;
    bytes +=
        kHostCopies * (value_bytes * static_cast<double>(m * row_values) + weight_bytes * static_cast<double>(n * k));
  }
  const int64_t memory_bytes = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  if (bytes > static_cast<double>(memory_bytes)) {
    fail(Status::kOutOfMemory, "{} {} needs at least {:.0f} GiB of host memory, but this machine has {}",
         name_of(point.operation), point.label(0), bytes / 0x1p30, human_bytes(memory_bytes));
  }
}

}  // namespace

Outcome Workload::measure_cublas(Cublas& /*cublas*/) { fail(Status::kInternal, "cuBLAS has only GEMMs"); }

std::unique_ptr<Workload> make_workload(const Case& point, const RunSettings& settings) {
  check_host_memory(point);
  switch (point.operation) {
    case Operation::kMoe: return make_moe_workload(point, settings);
    case Operation::kRoute: return make_route_workload(point, settings);
    case Operation::kQuantize: return make_quantize_workload(point, settings);
    case Operation::kDequantize: return make_dequantize_workload(point, settings);
    case Operation::kRmsNorm: return make_norm_workload(point, settings);
    default: return make_gemm_workload(point, settings);
  }
}

}  // namespace blockscale
