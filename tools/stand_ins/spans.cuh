// Every thread of a kernel calls these two.
#pragma once

#include "kernels/cuda/common/launch.cuh"
#include "stand_ins/spans.h"

namespace blockscale::stand_ins {
namespace {  // NOLINT(cert-dcl59-cpp,misc-anonymous-namespace-in-header): each file has its own log.

__device__ SpanLog span_log;
const bool kRegistered = register_log(span_log);

// It waits first, since a CTA on a spare SM would otherwise set itself up for free.
__device__ __forceinline__ void start_span() {
  cuda::wait_for_previous_kernel();
  if (threadIdx.x != 0) return;
  span_log.starts[blockIdx.x] = clock();
  atomicAdd(&span_log.launches[blockIdx.x], 1);
}

__device__ __forceinline__ void end_span() {
  const uint32_t end = clock();
  if (threadIdx.x % 32 != 0) return;
  const uint32_t launch = __ldcg(&span_log.launches[blockIdx.x]);
  atomicMax(&span_log.spans[launch % (SpanLog::kKept + 1)], end - __ldcg(&span_log.starts[blockIdx.x]));
  span_log.spans[(launch + 1) % (SpanLog::kKept + 1)] = 0;
}

}  // namespace
}  // namespace blockscale::stand_ins
