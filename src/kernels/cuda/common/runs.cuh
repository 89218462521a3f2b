// A thread's run of consecutive elements: moved in vectors of up to 16 bytes if it is aligned, else one by one.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "formats/dtype.h"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/pairs.cuh"

namespace blockscale::cuda {

template <int kBytes>
using VectorFor = std::conditional_t<kBytes % 16 == 0, uint4, std::conditional_t<kBytes % 8 == 0, uint2, uint32_t>>;

template <int kCount, bool kAligned = false, class T>
__device__ std::array<T, kCount> load_run(const T* from) {
  using Vector = VectorFor<kCount * sizeof(T)>;
  std::array<T, kCount> run;
  if (kAligned || reinterpret_cast<uintptr_t>(from) % sizeof(Vector) == 0) {
    std::array<Vector, sizeof(run) / sizeof(Vector)> vectors;
#pragma unroll
    for (size_t i = 0; i < vectors.size(); ++i) vectors[i] = __ldca(reinterpret_cast<const Vector*>(from) + i);
    memcpy(&run, &vectors, sizeof(run));
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) run[i] = from[i];
  }
  return run;
}

template <bool kAligned = false, class T, size_t kCount>
__device__ void store_run(T* to, const std::array<T, kCount>& run) {
  using Vector = VectorFor<kCount * sizeof(T)>;
  if (kAligned || reinterpret_cast<uintptr_t>(to) % sizeof(Vector) == 0) {
    std::array<Vector, sizeof(run) / sizeof(Vector)> vectors;
    memcpy(&vectors, &run, sizeof(run));
#pragma unroll
    for (size_t i = 0; i < vectors.size(); ++i) __stwb(reinterpret_cast<Vector*>(to) + i, vectors[i]);
  } else {
#pragma unroll
    for (size_t i = 0; i < kCount; ++i) to[i] = run[i];
  }
}

template <DType kType, size_t kCount>
__device__ std::array<float, kCount> widen_run(const std::array<uint16_t, kCount>& halves) {
  std::array<uint32_t, kCount / 2> pairs;
  memcpy(&pairs, &halves, sizeof(pairs));
  std::array<float, kCount> values;
#pragma unroll
  for (size_t i = 0; i < pairs.size(); ++i) {
    const float2 pair = unpack_pair<kType>(pairs[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
  return values;
}

template <DType kType, size_t kCount>
__device__ std::array<uint16_t, kCount> narrow_run(const std::array<float, kCount>& values) {
  std::array<uint32_t, kCount / 2> pairs;
#pragma unroll
  for (size_t i = 0; i < pairs.size(); ++i) pairs[i] = pack_pair<kType>(values[2 * i], values[2 * i + 1]);
  std::array<uint16_t, kCount> halves;
  memcpy(&halves, &pairs, sizeof(halves));
  return halves;
}

template <int kCount>
__device__ std::array<float, kCount> load_floats(const void* data, DType dtype, int64_t first) {
  if (dtype == DType::kF32) return load_run<kCount>(static_cast<const float*>(data) + first);
  const auto halves = load_run<kCount>(static_cast<const uint16_t*>(data) + first);
  return dtype == DType::kBf16 ? widen_run<DType::kBf16>(halves) : widen_run<DType::kF16>(halves);
}

template <size_t kCount>
__device__ void store_floats(void* data, DType dtype, int64_t first, const std::array<float, kCount>& values) {
  if (dtype == DType::kF32) return store_run(static_cast<float*>(data) + first, values);
  store_run(static_cast<uint16_t*>(data) + first,
            dtype == DType::kBf16 ? narrow_run<DType::kBf16>(values) : narrow_run<DType::kF16>(values));
}

// A matrix as runs, numbered along its rows. Kernels stride over them, since grid.x alone cannot hold the largest.
struct RunGrid {
  static constexpr int kThreads = 256;

  int64_t rows;
  int64_t runs_per_row;

  constexpr int64_t count() const { return rows * runs_per_row; }
  constexpr Grid launch_grid(int64_t max_ctas = std::numeric_limits<int32_t>::max()) const {
    return {std::min(ceil_div(count(), kThreads), max_ctas), kThreads};
  }

  // Calls visit(row, run). Warps stay whole, so that they can shuffle: the last threads may get rows past the end.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    for (int64_t first = int64_t{blockIdx.x} * kThreads; first < count(); first += int64_t{gridDim.x} * kThreads) {
      const int64_t index = first + threadIdx.x;
      visit(index / runs_per_row, index % runs_per_row);
    }
  }
};

}  // namespace blockscale::cuda
