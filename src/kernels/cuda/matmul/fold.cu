// Makes FoldedTiles from MXFP8, or straight from the unquantized values.
//
// A line's scale is the one that rounding up gives its largest value, and so is the largest of its blocks' own. Every
// scale is a power of two, so an element keeps its MXFP8 value unless it becomes subnormal under the line's.
// Eight lanes share a line, each with 16 of its values.
#include "kernels/cuda/common/codes.cuh"
#include "kernels/cuda/matmul/tiling.cuh"
#include "kernels/cuda/moe/activation.cuh"

namespace blockscale::cuda {
namespace {

constexpr int kRun = 16;
constexpr int kThreadLines = kTileLines * FoldedTile::kK / kRun / kTilingThreads;

// A source is what a stored word holds, and how two elements come out of it.
template <DType kType>
struct Values {
  static constexpr bool kScaled = false;
  static constexpr int kBytes = dtype_bytes(kType);

  // Elements `index` and `index + 1`, where the first is even.
  __device__ static float2 pair(const uint32_t* words, int index) {
    if constexpr (kType == DType::kF32) {
      return {__uint_as_float(words[index]), __uint_as_float(words[index + 1])};
    } else {
      return unpack_pair<kType>(words[index / 2]);
    }
  }

  // Element `index` of each of two rows.
  __device__ static float2 pair(const uint32_t* upper, const uint32_t* lower, int index) {
    const float2 above = pair(upper, index & ~1);
    const float2 below = pair(lower, index & ~1);
    return index % 2 == 0 ? float2{above.x, below.x} : float2{above.y, below.y};
  }
};

template <Format kFormat>
struct Codes {
  static constexpr bool kScaled = true;
  static constexpr int kBytes = 1;

  __device__ static float2 pair(const uint32_t* words, int index) {
    return decode_pair<kFormat>(words[index / 4] >> index % 4 * 8);
  }

  __device__ static float2 pair(const uint32_t* upper, const uint32_t* lower, int index) {
    return decode_pair<kFormat>(__byte_perm(*upper, *lower, 0x40 + 0x11 * index));
  }
};

// Only codes may lie at any address.
template <class Source, int kCount>
__device__ __forceinline__ auto load_elements(const uint8_t* from) {
  constexpr int kBytes = kCount * Source::kBytes;
  const auto bytes = load_run<kBytes, !Source::kScaled>(from);
  std::array<uint32_t, kBytes / 4> words;
  memcpy(&words, &bytes, kBytes);
  return words;
}

template <Format kFormat>
__device__ __forceinline__ void encode_line(const TileJob& job, int line, const float2 (&pairs)[kRun / 2], float peak) {
  const BlockScale scale = mx_block_scale(peak, element_of(kFormat), Recipe::kMxRceil);
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto encoded = [&](float2 pair) {
      return encode_pair<kFormat>(pair.x * scale.factor, pair.y * scale.factor);
    };
    words[i] = encoded(pairs[2 * i]) | encoded(pairs[2 * i + 1]) << 16;
  }
  job.store(line, threadIdx.x % 8, words);
  if (threadIdx.x % 8 == 0)
    reinterpret_cast<float*>(job.tile + FoldedTile::kScalesOffset)[line] = decode_e8m0(scale.byte);
}

// pair(j) gives the thread's elements 2j and 2j + 1. Each half of them has its own block's scale.
template <class Source, class Pair>
__device__ __forceinline__ void fold_line(const TileJob& job, int line, std::array<uint32_t, 2> scales, Pair pair) {
  float2 pairs[kRun / 2];
  float peak = 0;
#pragma unroll
  for (int j = 0; j < kRun / 2; ++j) {
    pairs[j] = pair(j);
    if constexpr (Source::kScaled) {
      const float scale = decode_e8m0(scales[j / 4]);
      pairs[j] = {pairs[j].x * scale, pairs[j].y * scale};
    }
    peak = at_least(at_least(peak, fabsf(pairs[j].x)), fabsf(pairs[j].y));
  }
#pragma unroll
  for (int mask = 1; mask < 8; mask *= 2) peak = at_least(peak, exchange(peak, mask));
  if (job.operand.matrix.format == Format::kMxfp8E4m3) {
    encode_line<Format::kMxfp8E4m3>(job, line, pairs, peak);
  } else {
    encode_line<Format::kMxfp8E5m2>(job, line, pairs, peak);
  }
}

template <class Source>
__device__ __forceinline__ void fold_rows(const TileJob& job) {
  const InputMatrix& matrix = job.operand.matrix;
  const auto k = static_cast<int>(threadIdx.x % 8 * kRun);
  const auto line = [](int i) { return static_cast<int>(threadIdx.x / 8) + i * (kTilingThreads / 8); };
  std::array<uint32_t, kRun * Source::kBytes / 4> words[kThreadLines]{};
  uint32_t scales[kThreadLines]{};
#pragma unroll
  for (int i = 0; i < kThreadLines; ++i) {
    if (line(i) >= job.rows || k >= job.cols) continue;
    const int64_t row = job.first_row + line(i);
    words[i] = load_elements<Source, kRun>(matrix.row_codes(row) + (job.first_col + k) * Source::kBytes);
    if constexpr (Source::kScaled) scales[i] = matrix.scale(row, (job.first_col + k) / 32);
  }
#pragma unroll
  for (int i = 0; i < kThreadLines; ++i)
    fold_line<Source>(job, line(i), {scales[i], scales[i]},
                      [&](int j) { return Source::pair(words[i].data(), 2 * j); });
}

// A thread takes 16 rows of 4 columns, and so transposes them in its own registers.
template <class Source>
__device__ __forceinline__ void fold_columns(const TileJob& job) {
  const InputMatrix& matrix = job.operand.matrix;
  const auto k = static_cast<int>(threadIdx.x % 8 * kRun);
  const auto line = static_cast<int>(threadIdx.x / 8 * kThreadLines);
  const int rows = line < job.cols ? job.rows - k : 0;
  const uint8_t* from = matrix.row_codes(job.first_row + k) + (job.first_col + line) * Source::kBytes;
  std::array<uint32_t, Source::kBytes> words[kRun]{};
  uint32_t scales[2][kThreadLines]{};
#pragma unroll
  for (int i = 0; i < kRun; ++i, from += matrix.codes_stride_bytes) {
    if (i >= rows) continue;
    words[i] = load_elements<Source, kThreadLines>(from);
    if (Source::kScaled && i % 8 == 0)
      load_column_scales(matrix, job.first_col + line, job.first_row + k + i, scales[i / 8]);
  }
#pragma unroll
  for (int i = 0; i < kThreadLines; ++i) {
    fold_line<Source>(job, line + i, {scales[0][i], scales[1][i]},
                      [&](int j) { return Source::pair(words[2 * j].data(), words[2 * j + 1].data(), i); });
  }
}

template <class Source>
__device__ __forceinline__ void fold_tile(const TileJob& job) {
  job.operand.matrix.columnwise ? fold_columns<Source>(job) : fold_rows<Source>(job);
}

// A tile of FP32 takes twice the registers, so the other sources have a kernel that keeps more CTAs on an SM.
template <bool kTakesF32>
__global__ void __launch_bounds__(kTilingThreads, kTakesF32 ? 2 : 4) fold(const __grid_constant__ TilingParams params) {
  for_each_tile<FoldedTile>(params, [](const TileJob& job) {
    const DType values = job.operand.values;
    if (values == DType::kBf16) {
      fold_tile<Values<DType::kBf16>>(job);
    } else if (values == DType::kF16) {
      fold_tile<Values<DType::kF16>>(job);
    } else if (kTakesF32 && values == DType::kF32) {
      fold_tile<Values<DType::kF32>>(job);
    } else if (job.operand.matrix.format == Format::kMxfp8E4m3) {
      fold_tile<Codes<Format::kMxfp8E4m3>>(job);
    } else {
      fold_tile<Codes<Format::kMxfp8E5m2>>(job);
    }
  });
}

}  // namespace

LaunchCode launch_fold(const TilingParams& params, const Device& device, void* stream) {
  const bool has_f32 = std::ranges::count(params.operands, DType::kF32, &TiledOperand::values) != 0;
  return launch_tiling(has_f32 ? fold<true> : fold<false>, params, device, stream);
}

}  // namespace blockscale::cuda
