#include "stand_ins/spans.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "arch/cuda.h"
#include "base/error.h"

namespace blockscale::stand_ins {
namespace {

std::vector<const SpanLog*>& logs() {
  static std::vector<const SpanLog*> symbols;
  return symbols;
}

}  // namespace

bool register_log(const SpanLog& symbol) noexcept {
  logs().push_back(&symbol);
  return true;
}

void clear_spans() {
  const SpanLog empty{};
  for (const SpanLog* symbol : logs()) cuda::check(cudaMemcpyToSymbol(symbol, &empty, sizeof(empty)), "clearing a log");
}

double mean_span() {
  for (const SpanLog* symbol : logs()) {
    SpanLog log{};
    cuda::check(cudaMemcpyFromSymbol(&log, symbol, sizeof(log)), "reading a log");
    if (log.launches[0] < SpanLog::kKept) continue;
    if (std::ranges::any_of(log.launches, [&](uint32_t count) { return count != 0 && count != log.launches[0]; }))
      fail(Status::kUnsupported, "the launches of a case must all have one grid");
    return std::accumulate(std::begin(log.spans), std::end(log.spans), 0.0) / SpanLog::kKept;
  }
  fail(Status::kInternal, "no kernel with stand-ins was launched {} times", SpanLog::kKept);
}

}  // namespace blockscale::stand_ins
