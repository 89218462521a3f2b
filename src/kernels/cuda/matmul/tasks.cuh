// What the back ends' matmuls share: the order of their tasks, and the epilogue.
#pragma once

#include "kernels/cuda/common/runs.cuh"
#include "kernels/cuda/matmul/batch.h"

namespace blockscale::cuda {

struct MatmulTask {
  const TiledMatmul& product;
  int32_t row;
  int32_t col;
};

struct NumberedTask {
  const TiledMatmul& product;
  uint32_t number;  // It counts from the product's first task.
};

__device__ __forceinline__ NumberedTask find_product(const MatmulBatch& batch, int64_t task) {
  int index = 0;
  while (task >= batch.products[index].end_task) ++index;
  return {batch.products[index], static_cast<uint32_t>(task - (index > 0 ? batch.products[index - 1].end_task : 0))};
}

// Tasks run down raster groups of that many, so that those that run at once share their operands in L2.
template <uint32_t kHeight, uint32_t kWidth>
__device__ MatmulTask rasterize(const TiledMatmul& product, uint32_t number, int32_t rows,
                                uint32_t raster_tasks = kMostRasterRows / kHeight) {
  const uint32_t raster_group_tasks = raster_tasks * ceil_div(product.n, kWidth);
  const uint32_t top = number / raster_group_tasks * raster_tasks;
  const uint32_t height = min(raster_tasks, ceil_div(rows, kHeight) - top);
  const uint32_t in_raster_group = number % raster_group_tasks;
  return {product, static_cast<int32_t>((top + in_raster_group % height) * kHeight),
          static_cast<int32_t>(in_raster_group / height * kWidth)};
}

// Scales accumulators, adds C and the bias, and stores them, 8 adjacent columns at a time.
class MatmulEpilogue {
 public:
  using Run = std::array<float, 8>;

  __device__ MatmulEpilogue(const TiledMatmul& product, DType dtype) : MatmulEpilogue(product, dtype, 0, product.m) {}

  // It adds that group's bias, and stores no row from `end_row` on.
  __device__ MatmulEpilogue(const TiledMatmul& product, DType dtype, int32_t group, int32_t end_row)
      : product_(product),
        bias_(product.bias != nullptr ? product.bias + int64_t{group} * product.n : nullptr),
        end_row_(end_row),
        dtype_(dtype),
        factor_(product.alpha) {
    if (product.global_scales[0] == nullptr && product.global_scales[1] == nullptr) return;
    double factor = product.alpha;
    for (int i = 0; i < 2; ++i) {
      const float* scale = product.global_scales[i];
      if (scale != nullptr) factor *= GlobalScale{*scale, product.global_scales_divide[i]}.multiplier();
    }
    factor_ = static_cast<float>(factor);
  }

  // A thread's rows are 8 apart and its runs kApart columns apart. sum(row, run, i) gives their values.
  //
  // The usual case is written out for each run. The general one is too long for that, so it is a loop over a copy of
  // the accumulators in local memory.
  template <int kRows, int kRuns, int kApart = 32, class Sum>
  __device__ __forceinline__ void store_all(int32_t row, int32_t col, Sum sum) const {
    if (is_plain(col + kApart * (kRuns - 1) + 8)) return store_plain<kRows, kRuns, kApart>(row, col, sum);
    Run runs[kRows * kRuns];
#pragma unroll
    for (int index = 0; index < kRows * kRuns * 8; ++index) {
      runs[index / 8][index % 8] = sum(index / 8 / kRuns, index / 8 % kRuns, index % 8);
    }
#pragma unroll 1
    for (int index = 0; index < kRows * kRuns; ++index)
      store(row + index / kRuns * 8, col + index % kRuns * kApart, runs[index]);
  }

  // Adjacent columns of one row. Its neighbours have other rows, so only store_sector(to, words) writes whole sectors.
  template <size_t kCols, class StoreSector>
  __device__ __forceinline__ void store_row(int32_t row, int32_t col, const float (&sums)[kCols],
                                            StoreSector store_sector) const {
    if (!is_plain(col + kCols) || (reinterpret_cast<uintptr_t>(product_.output) | product_.output_stride * 2) % 32 != 0)
      return store_all<1, kCols / 8, 8>(row, col, [&](int, int run, int i) { return sums[8 * run + i]; });
    if (row >= end_row_) return;
    with_float_dtype(dtype_, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      constexpr int kSectorCols = 32 / dtype_bytes(kType);
      auto* const to =
          static_cast<std::byte*>(product_.output) + (row * product_.output_stride + col) * (32 / kSectorCols);
#pragma unroll
      for (int first = 0; first < int{kCols}; first += kSectorCols) {
        auto values =
            bias_ != nullptr ? load_run<kSectorCols, true>(bias_ + col + first) : std::array<float, kSectorCols>{};
#pragma unroll
        for (int i = 0; i < kSectorCols; ++i) values[i] = fmaf(sums[first + i], factor_, values[i]);
        std::array<uint32_t, 8> words;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if constexpr (kType == DType::kF32) {
            words[i] = __float_as_uint(values[i]);
          } else {
            words[i] = pack_pair<kType>(values[2 * i], values[2 * i + 1]);
          }
        }
        store_sector(to + first / kSectorCols * 32, words);
      }
    });
  }

 private:
  // No C, no edge, and aligned.
  __device__ bool is_plain(int32_t end_col) const {
    const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
    return product_.beta == 0 && end_col <= product_.n &&
           (address(product_.output) | address(bias_) | product_.output_stride * 2) % 16 == 0;
  }

  template <int kRows, int kRuns, int kApart, class Sum>
  __device__ __forceinline__ void store_plain(int32_t row, int32_t col, Sum sum) const {
    with_float_dtype(dtype_, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const Run bias = bias_ != nullptr ? load_run<8, true>(bias_ + col + kApart * run) : Run{};
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          Run values;
#pragma unroll
          for (int j = 0; j < 8; ++j) values[j] = fmaf(sum(i, run, j), factor_, bias[j]);
          const int64_t first = (row + 8 * i) * product_.output_stride + col + kApart * run;
          if (row + 8 * i >= end_row_) continue;
          if constexpr (kType == DType::kF32) {
            store_run<true>(static_cast<float*>(product_.output) + first, values);
          } else {
            store_run<true>(static_cast<uint16_t*>(product_.output) + first, narrow_run<kType>(values));
          }
        }
      }
    });
  }

  __device__ void store(int32_t row, int32_t col, const Run& acc) const {
    if (row >= end_row_) return;
    const int64_t c_first = row * product_.c_stride + col;
    const int64_t first = row * product_.output_stride + col;
    if (col + 8 <= product_.n) {
      Run values = bias_ != nullptr ? load_run<8>(bias_ + col) : Run{};
      const Run c = product_.beta != 0 ? load_floats<8>(product_.c, dtype_, c_first) : Run{};
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = finish(acc[i], values[i], c[i]);
      return store_floats(product_.output, dtype_, first, values);
    }
#pragma unroll 1
    for (int i = 0; col + i < product_.n; ++i) {
      store_float(product_.output, dtype_, first + i,
                  finish(acc[i], bias_ != nullptr ? bias_[col + i] : 0,
                         product_.beta != 0 ? load_float(product_.c, dtype_, c_first + i) : 0));
    }
  }

  __device__ float finish(float sum, float bias, float c) const {
    return fmaf(product_.beta, c, fmaf(sum, factor_, bias));
  }

  const TiledMatmul& product_;
  const float* bias_;
  int32_t end_row_;
  DType dtype_;
  float factor_;
};

}  // namespace blockscale::cuda
