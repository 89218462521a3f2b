// Makes FoldedTiles from MXFP8, or straight from the unquantized values.
//
// A line's scale is the one that rounding up gives its largest value, and so is the largest of its blocks' own. Every
// scale is a power of two, so an element keeps its MXFP8 value unless it becomes subnormal under the line's.
// A tile of B takes one scale for all its lines where that costs next to nothing, since it halves the work of
// promoting. Eight lanes share a line, each with a run of 16 of its values.
#include "kernels/cuda/common/codes.cuh"
#include "kernels/cuda/matmul/tiling.cuh"
#include "kernels/cuda/moe/activation.cuh"

namespace blockscale::cuda {
namespace {

constexpr int kRun = 16;
// Under a tile's one scale, no value of a run that is this close to the tile's peak moves by 2^-9.8 of the run's.
constexpr float kSharedRange = 0x1p8F;
constexpr int kThreadLines = kTileLines * FoldedTile::kK / kRun / kTilingThreads;

// The larger magnitude in each half, or NaN; the signs mean nothing. It orders any float whose bits start a half, since
// only their own NaNs are BF16's.
__device__ __forceinline__ uint32_t larger_halves(uint32_t a, uint32_t b) {
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// A source says how elements lie in stored words. Its `pair`s are elements `index` and `index + 1`, where the first is
// even, and element `index` of each of two rows. Peaks are found without decoding: `halves` gives a word with element
// `index` at the top of one half, and `from_halves` that element again.
template <DType kType>
struct Values {
  static constexpr bool kScaled = false;
  static constexpr int kBytes = dtype_bytes(kType);

  __device__ static float2 pair(const uint32_t* words, int index) {
    if constexpr (kType == DType::kF32) {
      return {__uint_as_float(words[index]), __uint_as_float(words[index + 1])};
    } else {
      return unpack_pair<kType>(words[index / 2]);
    }
  }
  __device__ static float2 pair(const uint32_t* upper, const uint32_t* lower, int index) {
    const float2 above = pair(upper, index & ~1);
    const float2 below = pair(lower, index & ~1);
    return index % 2 == 0 ? float2{above.x, below.x} : float2{above.y, below.y};
  }

  __device__ static uint32_t halves(const uint32_t* words, int index) { return words[index / 2]; }
  __device__ static float from_halves(uint32_t word, int index) { return pair(&word, &word, index % 2).x; }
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

  __device__ static uint32_t halves(const uint32_t* words, int index) {
    return words[index / 4] << (index % 2 == 0 ? 8 : 0);
  }
  __device__ static float from_halves(uint32_t word, int index) {
    return decode_pair<kFormat>(word >> index / 2 % 2 * 16).y;
  }
};

template <int kWords, bool kAligned>
__device__ __forceinline__ std::array<uint32_t, kWords> load_words(const uint8_t* from) {
  if constexpr (kAligned) return load_run<kWords, true>(reinterpret_cast<const uint32_t*>(from));
  std::array<uint32_t, kWords> words{};
#pragma unroll
  for (int byte = 0; byte < 4 * kWords; ++byte) words[byte / 4] |= uint32_t{from[byte]} << byte % 4 * 8;
  return words;
}

// The tile's peak if all its lines may share that, and otherwise 0. A run of zeros suits any scale.
__device__ float shared_peak(const float (&run_peaks)[kThreadLines]) {
  constexpr int kWarps = kTilingThreads / 32;
  __shared__ uint2 of_warps[kWarps];
  uint2 range{~0U, 0};  // The least bits less one, and the greatest.
#pragma unroll
  for (const float peak : run_peaks)
    range = {min(range.x, __float_as_uint(peak) - 1), max(range.y, __float_as_uint(peak))};
  const auto over_warp = [](uint2 own) {
    return uint2{__reduce_min_sync(kWholeWarp, own.x), __reduce_max_sync(kWholeWarp, own.y)};
  };
  range = over_warp(range);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = range;
  __syncthreads();
  range = over_warp(of_warps[threadIdx.x % kWarps]);
  const float peak = __uint_as_float(range.y);
  return peak / kSharedRange <= __uint_as_float(range.x + 1) && is_finite(peak) ? peak : 0;
}

template <Format kFormat, class Pair>
__device__ __forceinline__ void encode_line(const TileJob& job, int line, float peak, uint32_t sign, Pair pair) {
  const BlockScale scale = mx_block_scale(peak, element_of(kFormat), Recipe::kMxRceil);
  const auto encoded = [&](int j) { return encode_pair<kFormat>(pair(j).x * scale.factor, pair(j).y * scale.factor); };
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = encoded(2 * i) | encoded(2 * i + 1) << 16;
  job.store(line, threadIdx.x % 8, words);
  auto* const scales = reinterpret_cast<uint32_t*>(job.tile + FoldedTile::kScalesOffset);
  if (threadIdx.x % 8 == 0) scales[line] = __float_as_uint(decode_e8m0(scale.byte)) | sign;
}

// What one thread has of a tile: a run of each of its lines. Each half of a run has its own block's scale.
template <class Source, bool kColumnwise>
struct Runs {
  static constexpr int kLoads = kColumnwise ? kRun : kThreadLines;
  static constexpr int kLoadWords = kRun * kThreadLines * Source::kBytes / 4 / kLoads;
  std::array<uint32_t, kLoadWords> words[kLoads]{};
  uint32_t scales[2][kThreadLines]{};

  __device__ static int first_k() { return static_cast<int>(threadIdx.x % 8 * kRun); }
  __device__ static int line(int i) {
    const auto eight = static_cast<int>(threadIdx.x / 8);
    return kColumnwise ? eight * kThreadLines + i : eight + i * (kTilingThreads / 8);
  }

  // Down columns that is 16 rows of 4 columns, so the thread transposes them in its own registers.
  template <bool kAligned>
  __device__ __forceinline__ void load(const TileJob& job) {
    const InputMatrix& matrix = job.operand.matrix;
    const int col = kColumnwise ? line(0) : first_k();
    const int rows = col < job.cols ? job.rows : 0;
    const uint8_t* const from = matrix.row_codes(job.first_row) + (job.first_col + col) * Source::kBytes;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int row = kColumnwise ? first_k() + i : line(i);
      if (row >= rows) continue;
      words[i] = load_words<kLoadWords, kAligned>(from + row * matrix.codes_stride_bytes);
      if constexpr (Source::kScaled && kColumnwise) {
        if (i % 8 == 0) load_column_scales(matrix, job.first_col + col, job.first_row + row, scales[i / 8]);
      } else if constexpr (Source::kScaled) {
        scales[0][i] = scales[1][i] = matrix.scale(job.first_row + row, (job.first_col + col) / 32);
      }
    }
  }

  // These two are of elements 2j and 2j + 1 of line i.
  __device__ float2 elements(int i, int j) const {
    if constexpr (kColumnwise) {
      return Source::pair(words[2 * j].data(), words[2 * j + 1].data(), i);
    } else {
      return Source::pair(words[i].data(), 2 * j);
    }
  }
  __device__ float scale(int i, int j) const { return Source::kScaled ? decode_e8m0(scales[j / 4][i]) : 1; }

  // The largest magnitude in half of line i's run, before its scale.
  __device__ float half_peak(int i, int half) const {
    if constexpr (Source::kBytes == 4) {
      float peak = 0;
#pragma unroll
      for (int j = 4 * half; j < 4 * half + 4; ++j)
        peak = at_least(at_least(peak, fabsf(elements(i, j).x)), fabsf(elements(i, j).y));
      return peak;
    } else {
      uint32_t peaks = 0;
#pragma unroll
      for (int k = 8 * half; k < 8 * half + 8; ++k) {
        if constexpr (kColumnwise) {
          peaks = larger_halves(peaks, Source::halves(words[k].data(), i));
        } else if (k % (4 / Source::kBytes) < 2 / Source::kBytes) {  // The other elements are in the high halves.
          peaks = larger_halves(peaks, Source::halves(words[i].data(), k));
        }
      }
      if constexpr (!kColumnwise) peaks = larger_halves(peaks, __byte_perm(peaks, 0, 0x1032));
      return fabsf(Source::from_halves(peaks, i));
    }
  }
  __device__ float peak(int i) const { return at_least(half_peak(i, 0) * scale(i, 0), half_peak(i, 1) * scale(i, 4)); }
};

template <class Source, Format kFormat, bool kColumnwise>
__device__ __forceinline__ void fold_runs(const TileJob& job) {
  Runs<Source, kColumnwise> runs;
  // Only codes may lie at any address. Deciding at each load would make it wait for the one before.
  const InputMatrix& matrix = job.operand.matrix;
  if (Source::kScaled && (reinterpret_cast<intptr_t>(matrix.codes) | matrix.codes_stride_bytes) % 16 != 0) {
    runs.template load<false>(job);
  } else {
    runs.template load<true>(job);
  }
  float peaks[kThreadLines];
#pragma unroll
  for (int i = 0; i < kThreadLines; ++i) peaks[i] = runs.peak(i);
  const float shared = job.operand.is_b ? shared_peak(peaks) : 0;
  const uint32_t sign = job.operand.is_b && shared == 0 ? 1U << 31 : 0;
#pragma unroll
  for (int i = 0; i < kThreadLines; ++i) {
    float peak = at_least(peaks[i], shared);
#pragma unroll
    for (int mask = 1; mask < 8; mask *= 2) peak = at_least(peak, exchange(peak, mask));
    encode_line<kFormat>(job, runs.line(i), peak, sign, [&](int j) {
      return float2{runs.elements(i, j).x * runs.scale(i, j), runs.elements(i, j).y * runs.scale(i, j)};
    });
  }
}

template <class Source, Format kFormat>
__device__ __forceinline__ void fold_source(const TileJob& job) {
  job.operand.matrix.columnwise ? fold_runs<Source, kFormat, true>(job) : fold_runs<Source, kFormat, false>(job);
}

template <Format kFormat, bool kTakesF32>
__device__ __forceinline__ void fold_format(const TileJob& job) {
  const DType values = job.operand.values;
  if (values == DType::kBf16) return fold_source<Values<DType::kBf16>, kFormat>(job);
  if (values == DType::kF16) return fold_source<Values<DType::kF16>, kFormat>(job);
  if (kTakesF32 && values == DType::kF32) return fold_source<Values<DType::kF32>, kFormat>(job);
  fold_source<Codes<kFormat>, kFormat>(job);
}

// A tile of FP32 takes twice the registers, so the other sources have a kernel that keeps more CTAs on an SM.
template <bool kTakesF32>
__global__ void __launch_bounds__(kTilingThreads, kTakesF32 ? 2 : 4) fold(const __grid_constant__ TilingParams params) {
  const TileJob job = own_tile<FoldedTile>(params);
  if (job.tile == nullptr) return;
  if (job.operand.matrix.format == Format::kMxfp8E4m3) return fold_format<Format::kMxfp8E4m3, kTakesF32>(job);
  fold_format<Format::kMxfp8E5m2, kTakesF32>(job);
}

}  // namespace

LaunchCode launch_fold(const TilingParams& params, const Device& device, void* stream) {
  const bool has_f32 = std::ranges::count(params.operands, DType::kF32, &TiledOperand::values) != 0;
  return launch_tiling(has_f32 ? fold<true> : fold<false>, params, device, stream);
}

}  // namespace blockscale::cuda
