// The norm of BF16 rows fused with MXFP8 quantizing, in one pass over the input.
//
// For the row-wise output alone, a block holds a row in registers. For both outputs, a cluster holds 32 rows, and its
// blocks exchange their parts of each row's sums. The two kernels add in the same order, so their bits agree:
// a chunk's 8 terms in turn, a span's 8 chunks as a tree, a part's spans in turn, and the parts as a tree.
#include <array>
#include <bit>

#include "kernels/cuda/common/runs.cuh"
#include "kernels/cuda/norm/bf16_chunks.cuh"
#include "kernels/cuda/norm/scale_padding.h"

namespace blockscale::cuda {
namespace {

constexpr int kSpan = 64;
constexpr int kMostParts = 16;
constexpr int kTileRows = 32;
constexpr int kUsualWarps = 8;  // Four small blocks on an SM overlap better than two large ones.
constexpr int kMostWarps = 16;
constexpr int kMostRowCols = 32768;

struct Params {
  NormCall call;
  int32_t rows;
  int32_t cols;
  float inverse_cols;
  uint32_t parts;
  int32_t log2_parts;  // In a cluster.
  uint32_t part_spans;
  int32_t prefetch_rows;  // How far ahead a block asks L2 for the input.
};

// Each of the first three adds to the one before: a zero-centred gamma; then LayerNorm and the residual. kGiven reads
// the statistics, if there is a norm.
enum class Mode : uint8_t { kPlainRms, kRms, kAny, kGiven };

constexpr bool is_rms(Mode mode) { return mode <= Mode::kRms; }

// Those of the chunk that is `offset` columns after `col`.
template <Mode kMode>
__device__ ColumnWeights load_weights(const NormCall& call, int col, int offset = 0) {
  const auto load = [&](const void* data) { return Chunk::load(static_cast<const uint16_t*>(data) + col, offset); };
  ColumnWeights weights;
  if (kMode == Mode::kGiven && call.gamma == nullptr) return weights;
  weights.gamma = load(call.gamma);
  if (kMode != Mode::kPlainRms) weights.gamma_offset = call.norm.gamma_offset();
  if (!is_rms(kMode) && call.beta != nullptr) weights.beta = load(call.beta);
  return weights;
}

// All the loads come before the first store, which could alias them.
template <int kCount, class Place>
__device__ void add_residual(const NormCall& call, Chunk (&x)[kCount], Place place) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto [inside, row, col] = place(i);
    if (inside) x[i] = x[i].plus(Chunk::load(call.residual, row * call.residual_stride + col));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto [inside, row, col] = place(i);
    if (inside) x[i].store(call.sum, row * call.sum_stride + col);
  }
}

struct ChunkPlace {
  bool inside;
  int64_t row;
  int col;
};

// ---- A row to a block. A thread holds two runs of 16 elements. ----

constexpr int kRowChunks = 4;

template <class Term>
__device__ float row_mean(const Params& params, float* span_sums, Term term) {
#pragma unroll
  for (int run = 0; run < kRowChunks / 2; ++run) {
    const float sum = lane_sum<4>(term(2 * run) + term(2 * run + 1));
    if (threadIdx.x % 4 == 0) span_sums[(run * blockDim.x + threadIdx.x) / 4] = sum;
  }
  __syncthreads();
  const uint32_t part = threadIdx.x % kMostParts;
  float sum = 0;
  if (part < params.parts) {
#pragma unroll 4
    for (uint32_t span = 0; span < params.part_spans; ++span) sum += span_sums[part * params.part_spans + span];
  }
  return lane_sum<kMostParts>(sum) * params.inverse_cols;
}

template <class Y, Mode kMode>
__global__ void __maxnreg__(65536 / (kMostRowCols / 8 / kRowChunks)) norm_row(const __grid_constant__ Params params) {
  __shared__ float span_sums[2][kMostRowCols / kSpan];
  const NormCall& call = params.call;
  const int64_t row = blockIdx.x;
  const auto place = [&](int i) {
    const int col = static_cast<int>(i / 2 * blockDim.x + threadIdx.x) * 16 + i % 2 * 8;
    return ChunkPlace{col - i % 2 * 8 < params.cols, row, col};
  };
  wait_for_previous_kernel();
  let_next_kernel_start();

  const auto* const input = static_cast<const uint16_t*>(call.input) + row * call.input_stride;
  Chunk x[kRowChunks];
#pragma unroll
  for (int i = 0; i < kRowChunks; ++i) {
    x[i] = place(i).inside ? Chunk::load(input + place(i - i % 2).col, i % 2 * 8) : Chunk{};
  }
  float mean = 0;
  if constexpr (kMode == Mode::kAny) {
    if (call.residual != nullptr) add_residual(call, x, place);
    if (call.mean != nullptr) {
      mean = row_mean(params, span_sums[1], [&](int i) { return x[i].sum(); });
      if (threadIdx.x == 0) call.mean[row] = mean;
    }
  }
  float squares[kRowChunks];
#pragma unroll
  for (int i = 0; i < kRowChunks; ++i) squares[i] = is_rms(kMode) || place(i).inside ? x[i].squares(mean) : 0;
  // Our own loads have landed: keep DRAM busy while this block computes.
  if (const int col = static_cast<int>(threadIdx.x) * kSpan;
      row + params.prefetch_rows < params.rows && col < params.cols) {
    prefetch_line(input + params.prefetch_rows * call.input_stride + col);
  }
  const float rsigma = rsqrtf(row_mean(params, span_sums[0], [&](int i) { return squares[i]; }) + call.norm.epsilon);
  if (threadIdx.x == 0) call.rsigma[row] = rsigma;
  if (kMode == Mode::kAny && !call.has_rowwise()) return;

#pragma unroll
  for (int i = 0; i < kRowChunks; i += 2) {
    const auto [inside, _, col] = place(i);
    const Y left = Y::of(x[i], mean, rsigma, load_weights<kMode>(call, inside ? col : 0));
    const Y right = Y::of(x[i + 1], mean, rsigma, load_weights<kMode>(call, inside ? col : 0, 8));
    uint32_t peaks = peak_of(left.peaks(), right.peaks());
    peaks = peak_of(peaks, __byte_perm(peaks, 0, 0x1032));
    const ScalePair scale(peak_of(peaks, exchange(peaks, 1)));
    const uint2 low = left.encode(Chunk::filled(scale.inverses()));
    const uint2 high = right.encode(Chunk::filled(scale.inverses()));
    if (!inside) continue;
    __stwb(reinterpret_cast<uint4*>(call.rowwise.codes + row * call.rowwise.codes_stride_bytes + col),
           {low.x, low.y, high.x, high.y});
    if (threadIdx.x % 2 == 0) {
      call.rowwise.scales[scale_offset(call.rowwise.scale_layout, call.rowwise.scales_stride_bytes, blockIdx.x,
                                       static_cast<uint32_t>(col) / 32, static_cast<uint32_t>(params.cols) / 32)] =
          scale.bytes();
    }
  }
}

// ---- 32 rows to a cluster, a part of them to a block, a span to a warp, and 8 rows by 8 columns to a thread. ----

// Sums 32 numbers, one in each lane, over every warp of a cluster.
struct ClusterSum {
  float from_warp[kMostWarps][kTileRows];
  float from_part[kMostParts][kTileRows];
  uint64_t arrived;

  // One thread, before the cluster's barrier.
  __device__ void expect(uint32_t parts) {
    barrier_init(shared_address(&arrived), 1);
    barrier_arrive_expecting(shared_address(&arrived), static_cast<int>(parts * sizeof(from_part[0])));
  }

  // Returns only when all that was sent here has arrived, so a block may then leave without another barrier.
  __device__ float total(float value, uint32_t parts) {
    const uint32_t lane = threadIdx.x % 32;
    from_warp[threadIdx.x / 32][lane] = value;
    __syncthreads();
    if (threadIdx.x < 32) {
      float sum = 0;
#pragma unroll 4
      for (uint32_t warp = 0; warp < blockDim.x / 32; ++warp) sum += from_warp[warp][lane];
      const uint32_t to = shared_address(&from_part[blockIdx.x & (parts - 1)][lane]);
#pragma unroll 2
      for (uint32_t peer = 0; peer < parts; ++peer) {
        send_float(in_cta(to, peer), sum, in_cta(shared_address(&arrived), peer));
      }
    }
    barrier_wait(shared_address(&arrived), 0);
    return tree<kMostParts>(0, parts);
  }

 private:
  template <uint32_t kCount>
  __device__ float tree(uint32_t first, uint32_t parts) const {
    if constexpr (kCount == 1) {
      return first < parts ? from_part[first][threadIdx.x % 32] : 0;
    } else {
      return tree<kCount / 2>(first, parts) + tree<kCount / 2>(first + kCount / 2, parts);
    }
  }
};

// Eight lanes each hold a term of eight sums. Seven shuffles leave sum i in the i-th of those lanes.
template <class Term>
__device__ float transposed_sum(Term term) {
  float sums[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = term(i);
#pragma unroll
  for (int mask = 1; mask < 8; mask *= 2) {
    const bool odd = (threadIdx.x & mask) != 0;
#pragma unroll
    for (int i = 0; i < 4 / mask; ++i) {
      sums[i] = (odd ? sums[2 * i + 1] : sums[2 * i]) + exchange(odd ? sums[2 * i] : sums[2 * i + 1], mask);
    }
  }
  return sums[0];
}

// With y in BF16 the tile stays in registers, y replacing x. In FP32 it would spill, so x waits in shared memory,
// where each thread touches only its own chunks, and y is computed twice.
template <class Y, Mode kMode, bool kRagged>
class Tile {
 public:
  using RowScales = uint8_t[kTileRows][2 * kMostWarps + 4];

  __device__ explicit Tile(const Params& params)
      : params_(params),
        call_(params.call),
        part_(kMode == Mode::kGiven ? blockIdx.x % params.parts : blockIdx.x & (params.parts - 1)),
        block_(kMode == Mode::kGiven ? blockIdx.x / params.parts : blockIdx.x >> params.log2_parts),
        first_row_(block_ * kTileRows + (lane() & 24)),
        col_((part_ * warps() + threadIdx.x / 32) * kSpan + lane() % 8 * 8),
        rows_(!kRagged             ? 8
              : col_ < params.cols ? params.rows - first_row_
                                   : 0) {}

  __device__ void load() {
    const bool given = kMode == Mode::kGiven;
    const int64_t stride = given ? call_.x_stride() : call_.input_stride;
    const auto* from = static_cast<const uint16_t*>(given ? call_.x() : call_.input) + first_row_ * stride + col_;
#pragma unroll
    for (int i = 0; i < 8; ++i, from += stride) x_[i] = i < rows_ ? Chunk::load(from, 0) : Chunk{};
    weights_ = load_weights<kMode>(call_, rows_ > 0 ? col_ : 0);
    if (kMode == Mode::kAny && call_.residual != nullptr) {
      add_residual(call_, x_, [&](int i) { return ChunkPlace{i < rows_, first_row_ + i, col_}; });
    }
  }

  // Lane l gets the statistics of the tile's row l.
  __device__ void find_statistics(ClusterSum* sums) {
    const bool writes = part_ == 0 && threadIdx.x < 32 && lane_row() < params_.rows;
    const bool centres = kMode == Mode::kAny && call_.mean != nullptr;
    if (centres) {
      cluster_wait();
      mean_ = sums[1].total(transposed_sum([&](int i) { return x_[i].sum(); }), params_.parts) * params_.inverse_cols;
      if (writes) call_.mean[lane_row()] = mean_;
    }
    const float squares = transposed_sum([&](int i) {
      const float sum = x_[i].squares(mean(i));
      return kMode == Mode::kRms || i < rows_ ? sum : 0;
    });
    park();
    // Our own loads have landed: keep DRAM busy while this block waits and computes.
    if (const int64_t row = lane_row() + params_.prefetch_rows; row < params_.rows && rows_ > 0) {
      prefetch_line(static_cast<const uint16_t*>(call_.input) + row * call_.input_stride + col_);
    }
    if (!centres) cluster_wait();
    rsigma_ = rsqrtf(sums[0].total(squares, params_.parts) * params_.inverse_cols + call_.norm.epsilon);
    if (writes) call_.rsigma[lane_row()] = rsigma_;
  }

  __device__ void read_statistics() {
    if (call_.mean != nullptr && lane_row() < params_.rows) mean_ = call_.mean[lane_row()];
    if (call_.rsigma != nullptr && lane_row() < params_.rows) rsigma_ = call_.rsigma[lane_row()];
    park();
  }

  // Two rows at a time, so that one pair carries both of their peaks. Returns the columns' peaks.
  __device__ Y quantize_rows(RowScales& scales) {
    const bool wanted = kMode == Mode::kRms || call_.has_rowwise();
    const int64_t stride = call_.rowwise.codes_stride_bytes;
    uint8_t* to = call_.rowwise.codes + first_row_ * stride + col_;
    Y column_peaks;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const Y y[2] = {normalize(i), normalize(i + 1)};
      const uint32_t upper = y[0].peaks();
      const uint32_t lower = y[1].peaks();
      uint32_t peaks = peak_of(__byte_perm(upper, lower, 0x5410), __byte_perm(upper, lower, 0x7632));
      peaks = peak_of(peaks, exchange(peaks, 1));
      const ScalePair scale(peak_of(peaks, exchange(peaks, 2)));
#pragma unroll
      for (int half = 0; half < 2; ++half, to += stride) {
        const uint2 codes = y[half].encode(spread(scale.inverses(), half));
        if (wanted && i + half < rows_) __stwb(reinterpret_cast<uint2*>(to), codes);
        if (i + half < rows_) column_peaks.keep_peaks(y[half]);
        if constexpr (Y::kReplacesX) x_[i + half] = y[half].values;
      }
      if (lane() % 4 < 2) {
        scales[(lane() & 24) + i + lane() % 2][threadIdx.x / 32 * 2 + lane() % 8 / 4] =
            scale.bytes() >> lane() % 2 * 16;
      }
    }
    return column_peaks;
  }

  __device__ void quantize_columns(const Y& column_peaks) {
    Chunk inverses;
    uint32_t bytes[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t peaks = column_peaks.pair_of_peaks(j);
      peaks = peak_of(peaks, exchange(peaks, 8));
      const ScalePair scale(peak_of(peaks, exchange(peaks, 16)));
      inverses.pairs[j] = scale.inverses();
      bytes[j] = scale.bytes();
    }
    if (lane() < 8 && rows_ > 0) {
      store_column_scales({__byte_perm(bytes[0], bytes[1], 0x6420), __byte_perm(bytes[2], bytes[3], 0x6420)});
    }
    const int64_t stride = call_.columnwise.codes_stride_bytes;
    uint8_t* to = call_.columnwise.codes + first_row_ * stride + col_;
#pragma unroll
    for (int i = 0; i < 8; ++i, to += stride) {
      uint2 codes;
      if constexpr (Y::kReplacesX) {
        codes = Y{x_[i]}.encode(inverses);
      } else {
        codes = normalize(i).encode(inverses);
      }
      if (i < rows_) __stwb(reinterpret_cast<uint2*>(to), codes);
    }
  }

  // They leave together, a row's bytes from one warp.
  __device__ void store_row_scales(const RowScales& scales) const {
    const OutputMatrix& output = call_.rowwise;
    const uint32_t blocks = static_cast<uint32_t>(params_.cols) / 32;
    const uint32_t block = part_ * 2 * warps() + lane();
    __syncthreads();
    if (lane() >= 2 * warps() || block >= blocks) return;
    const auto rows = static_cast<uint32_t>(min(kTileRows, params_.rows - block_ * kTileRows));
    // The tiled layout keeps 32 consecutive rows 16 bytes apart.
    const int64_t step = output.scale_layout == ScaleLayout::kLinear ? output.scales_stride_bytes : 16;
    uint8_t* const to = output.scales + scale_offset(output.scale_layout, output.scales_stride_bytes,
                                                     static_cast<uint32_t>(block_) * kTileRows, block, blocks);
#pragma unroll 1
    for (uint32_t row = threadIdx.x / 32; row < rows; row += warps()) to[row * step] = scales[row][lane()];
  }

 private:
  __device__ static uint32_t lane() { return threadIdx.x % 32; }
  __device__ static uint32_t warps() { return blockDim.x / 32; }
  __device__ int32_t lane_row() const { return block_ * kTileRows + lane(); }
  __device__ float mean(int i) const { return kMode == Mode::kRms ? 0 : __shfl_sync(kWholeWarp, mean_, i, 8); }

  __device__ static Chunk* parked(int i) {
    extern __shared__ Chunk parked_chunks[];
    return parked_chunks + (threadIdx.x / 32 * 8 + i) * 32 + lane();
  }
  __device__ void park() const {
#pragma unroll
    for (int i = 0; i < 8 && !Y::kReplacesX; ++i) *parked(i) = x_[i];
  }

  __device__ Y normalize(int i) const {
    Chunk x = x_[i];
    if constexpr (!Y::kReplacesX) {  // Volatile, so that each pass really reads again and frees its registers.
      asm volatile("ld.volatile.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(x.pairs[0]), "=r"(x.pairs[1]), "=r"(x.pairs[2]), "=r"(x.pairs[3])
                   : "r"(shared_address(parked(i)))
                   : "memory");
    }
    return Y::of(x, mean(i), __shfl_sync(kWholeWarp, rsigma_, i, 8), weights_);
  }

  __device__ void store_column_scales(uint2 bytes) const {
    const OutputMatrix& output = call_.columnwise;
    const uint32_t blocks = ceil_div(static_cast<uint32_t>(params_.rows), 32U);
    const bool linear = output.scale_layout == ScaleLayout::kLinear;
    uint8_t* const to = output.scales + (linear ? block_ * output.scales_stride_bytes + col_
                                                : tiled_scale_offset(static_cast<uint32_t>(col_),
                                                                     static_cast<uint32_t>(block_), blocks));
    if (linear && reinterpret_cast<uintptr_t>(to) % sizeof(bytes) == 0)
      return __stwb(reinterpret_cast<uint2*>(to), bytes);
#pragma unroll
    for (int i = 0; i < 8; ++i) to[linear ? i : 16 * i] = (i < 4 ? bytes.x : bytes.y) >> i % 4 * 8;
  }

  const Params& params_;
  const NormCall& call_;
  const uint32_t part_;
  const int32_t block_;  // Of 32 rows.
  const int32_t first_row_;
  const int32_t col_;
  const int32_t rows_;  // How many of this thread's lie in the matrix; it may be negative, or above 8.
  Chunk x_[8];
  ColumnWeights weights_;
  float mean_ = 0;
  float rsigma_ = 1;
};

template <class Y, Mode kMode, bool kRagged>
__global__ void __maxnreg__(kMode == Mode::kRms     ? 72
                            : kMode == Mode::kGiven ? 96
                                                    : 128) norm_tile(const __grid_constant__ Params params) {
  using ThisTile = Tile<Y, kMode, kRagged>;
  __shared__ typename ThisTile::RowScales row_scales;
  ThisTile tile(params);
  wait_for_previous_kernel();
  let_next_kernel_start();
  tile.load();
  if constexpr (kMode == Mode::kGiven) {
    tile.read_statistics();
  } else {
    __shared__ ClusterSum sums[kMode == Mode::kAny ? 2 : 1];
    if (threadIdx.x == 0) {
      for (ClusterSum& sum : sums) sum.expect(params.parts);
      publish_barriers();
    }
    __syncwarp();
    cluster_arrive();  // The only cluster barrier, and it hides behind the loads.
    tile.find_statistics(sums);
  }
  const Y column_peaks = tile.quantize_rows(row_scales);
  if (kMode != Mode::kGiven || params.call.has_columnwise()) tile.quantize_columns(column_peaks);
  if (kMode == Mode::kRms || params.call.has_rowwise()) tile.store_row_scales(row_scales);
}

// ---- Launching ----

Params params_for(const Problem& problem, const Device& device, const NormCall& call) {
  const auto spans = static_cast<uint32_t>(ceil_div(problem.k, kSpan));
  const uint32_t parts = std::clamp<uint32_t>(std::bit_ceil(ceil_div(spans, kUsualWarps)), 2, kMostParts);
  // On an H100 a tenth of L2 is as good as any distance, and a fifth is worse than no prefetch.
  const int64_t prefetch_rows = round_up(ceil_div(device.l2_bytes / 10, 2 * problem.k), kTileRows);
  return {call,  static_cast<int32_t>(problem.m), static_cast<int32_t>(problem.k), 1 / static_cast<float>(problem.k),
          parts, std::countr_zero(parts),         ceil_div(spans, parts),          static_cast<int32_t>(prefetch_rows)};
}

bool is_rms_alone(const NormCall& call) {
  return call.norm.kind == NormKind::kRms && call.residual == nullptr && call.has_rowwise();
}

template <class Y>
LaunchCode launch_rows(const Params& params, const Device& device) {
  const bool plain = is_rms_alone(params.call) && !params.call.norm.zero_centered_gamma;
  const auto kernel = plain ? norm_row<Y, Mode::kPlainRms> : norm_row<Y, Mode::kAny>;
  const Grid grid{params.rows, round_up(ceil_div(params.cols, 8 * kRowChunks), 32)};
  return launch_chained(kernel, grid, device, params.call.stream, params);
}

template <class Y>
LaunchCode launch_tiles(void (*kernel)(Params), const Params& params, bool clustered, const Device& device) {
  constexpr int64_t kWarpBytes = Y::kReplacesX ? 0 : 8 * 32 * sizeof(Chunk);
  constexpr uint32_t kPortableCluster = 8;
  if (kWarpBytes != 0 && params.part_spans > kUsualWarps) {
    if (const LaunchCode code = reserve_shared_memory(kernel, kMostWarps * kWarpBytes)) return code;
  }
  if (clustered && params.parts > kPortableCluster) {
    if (const LaunchCode code = cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1)) {
      return code;
    }
  }
  const Grid grid{.ctas = int64_t{ceil_div(params.rows, kTileRows)} * params.parts,
                  .threads = static_cast<int>(32 * params.part_spans),
                  .smem_bytes = params.part_spans * kWarpBytes,
                  .cluster_ctas = clustered ? static_cast<int>(params.parts) : 0};
  return launch_chained(kernel, grid, device, params.call.stream, params);
}

// A cluster must fit one group of SMs, and only the large chips are sure to have groups of that many.
bool fits_cluster(const Params& params, const Device& device) {
  constexpr int kLargeChipSms = 100;
  return device.features.contains(Feature::kClusters) && params.part_spans <= kMostWarps &&
         (params.parts < kMostParts || device.cores >= kLargeChipSms);
}

template <class Y>
LaunchCode launch_with(Params params, const Device& device) {
  const NormCall& call = params.call;
  if (call.norm.kind != NormKind::kNone) {
    if (!call.has_columnwise()) return launch_rows<Y>(params, device);
    if (fits_cluster(params, device)) {
      const bool whole = params.rows % kTileRows == 0 && params.parts * params.part_spans * kSpan == params.cols;
      const auto rms = whole ? norm_tile<Y, Mode::kRms, false> : norm_tile<Y, Mode::kRms, true>;
      return launch_tiles<Y>(is_rms_alone(call) ? rms : norm_tile<Y, Mode::kAny, true>, params, true, device);
    }
    if (const LaunchCode code = launch_rows<Y>(params, device)) return code;
    params.call.rowwise = {};
  }
  const auto spans = static_cast<uint32_t>(ceil_div(params.cols, kSpan));
  params.parts = ceil_div(spans, kUsualWarps);
  params.part_spans = ceil_div(spans, params.parts);
  return launch_tiles<Y>(norm_tile<Y, Mode::kGiven, true>, params, false, device);
}

LaunchCode launch(const Problem& problem, const Device& device, const NormCall& call) {
  const bool exact = call.norm.f32_intermediate && call.norm.kind != NormKind::kNone;
  const auto launch_kernels = exact ? launch_with<ExactY> : launch_with<RoundedY>;
  if (const LaunchCode code = launch_kernels(params_for(problem, device, call), device)) return code;
  return zero_scale_padding(call, device);
}

const char* refuse(const Problem& problem, const Device&) {
  if (problem.recipe != Recipe::kMxRceil) return "takes only the recipe 'rceil'";
  return problem.k > kMostRowCols ? "holds rows of at most 32768 elements" : nullptr;
}

}  // namespace

std::span<const Kernel> norm_bf16_kernels() {
  static constexpr std::array kKernels{
      Kernel{.name = "cuda_norm_bf16",
             .needs = {.formats = {Format::kMxfp8E4m3},
                       .dtypes = {DType::kBf16},
                       .smem_bytes = 2 * sizeof(ClusterSum) + kMostWarps * 8 * 32 * sizeof(Chunk)},
             .refuse = refuse,
             .norm = launch}};
  return kKernels;
}

}  // namespace blockscale::cuda
