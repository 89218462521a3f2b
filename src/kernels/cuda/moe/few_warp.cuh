// A warp of the few-token kernel: which chunks it takes, how they reach it, and their MMAs.
#pragma once

#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/moe/few_routing.cuh"
#include "kernels/cuda/weights/band_decode.cuh"

namespace blockscale::cuda::few {

inline constexpr int kWarps = 8;
inline constexpr int kColumnBytes = 2 * kChunkK + 16;  // The 16 keeps ldmatrix free of bank conflicts.

// Beside the chunk in its registers, a warp has this many in flight. In a cluster, more than one measures slower.
// Without clusters there are fewer warps, so each must keep more.
constexpr int warp_stages(bool clusters) { return clusters ? 1 : 2; }
constexpr int stage_bytes(Format format, int columns) { return chunk_bytes(format) + columns * kColumnBytes; }

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % 32); }

// A warp's chunks, in the order of use. With two gate/up bands, even warps take the first, and odd ones the second.
template <int kBands>
struct WarpWork {
  __device__ WarpWork(const Params& params, Products products, int of_slice, int warp)
      : warps(kWarps << params.cluster_ctas_log2), first(warp), n_slice(of_slice) {
    static_assert(kWarps == 1 << 3);
    const int warps_log2 = 3 + params.cluster_ctas_log2;
    const bool has_band = gate_up_band() < params.gate_up.bands && products != Products::kDown;
    gate_up_chunks =
        has_band ? (params.gate_up.chunks - warp / kBands + warps / kBands - 1) >> (warps_log2 - kBands / 2) : 0;
    chunks = gate_up_chunks;
    if (products != Products::kGateUp) chunks += (params.down.bands - warp + warps - 1) >> warps_log2;
  }

  __device__ int gate_up_band() const { return kBands * n_slice + first % kBands; }
  __device__ int k_chunk(int index) const { return first / kBands + index * (warps / kBands); }
  __device__ int down_band(int index) const { return first + (index - gate_up_chunks) * warps; }

  int warps;  // The cluster has this many.
  int first;
  int n_slice;
  int gate_up_chunks;
  int chunks;
};

// acc[p][i] and acc[p][2 + i] are the rows of the thread's pair p, for column 2t + i.
using Accumulators = float[4][4];

// Four adjacent rows, from 32 * half + lane / 4 * 4 on.
__device__ __forceinline__ float4 rows_of(const Accumulators& acc, int half, int i) {
  return {acc[2 * half][i], acc[2 * half][2 + i], acc[2 * half + 1][i], acc[2 * half + 1][2 + i]};
}

// An MMA's B operands for a chunk. Columns past the last repeat it.
struct Columns {
  __device__ void load(uint32_t from, int columns) {
    from += min(lane() % 8, columns - 1) * kColumnBytes + lane() / 8 * 16;
    words[0] = load_matrices(from);
    words[1] = load_matrices(from + 64);
  }
  __device__ uint2 step(int index) const {
    const uint4& two = words[index / 2];
    return index % 2 == 0 ? uint2{two.x, two.y} : uint2{two.z, two.w};
  }

  uint4 words[2];
};

// Waits for the next chunk, as far as this thread copies it, and for all that it copied before.
template <bool kClusters>
__device__ __forceinline__ void wait_for_own_copies() {
  kClusters ? wait_for_copies() : wait_for_commits<warp_stages(kClusters) - 1>();
}

// GPUs with clusters also have bulk copies, which count on the barrier `full`. Elsewhere the lanes copy the chunks,
// each in a group of its own.
template <Format kFormat, DType kType, int kBands, bool kClusters>
class WeightLoader {
 public:
  // `token` is that of the column that this lane copies.
  __device__ WeightLoader(const Params& params, const WarpWork<kBands>& work, const ExpertPass& pass, int token,
                          uint32_t stage, uint32_t full)
      : params_(params),
        work_(work),
        columns_(pass.columns),
        stage_(stage),
        full_(full),
        gate_up_(first_band(params.gate_up, pass.expert) + int64_t{work.gate_up_band()} * params.gate_up.band_bytes),
        down_(first_band(params.down, pass.expert) + work.n_slice * kChunkBytes),
        token_(params.input + token * params.input_stride_bytes) {
    request<true>(0);
  }

  // What else the thread has copied by now joins the first chunk.
  __device__ void request_second() const {
    if constexpr (!kClusters) {
      commit_copies();
      request<true>(1);
      commit_copies();
    }
  }

  template <bool kFirstProduct>
  __device__ __forceinline__ void multiply(int index, Columns& columns, Accumulators& acc) const {
    if (kFirstProduct || !kClusters) wait_for_own_copies<kClusters>();
    if constexpr (kClusters) barrier_wait(full_, index % 2);
    __syncwarp();
    const uint32_t stage = stage_of(index);
    PackedChunk<kFormat, kType, 2> packed[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) packed[half].load(stage, 16 * half + lane() / 4 * 2);
    if (kFirstProduct) columns.load(stage + kChunkBytes, columns_);
    if constexpr (kClusters) fence_async_proxy();  // Or the refill could overtake these loads.
    __syncwarp();
    request<kFirstProduct>(index + kStages);
    if constexpr (!kClusters) commit_copies();
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        Fragment weights;
        packed[pair / 2].decode(pair % 2, step, weights);
        mma_16x8x16<kType>(acc[pair], weights, columns.step(step));
      }
    }
  }

 private:
  static constexpr int kChunkBytes = chunk_bytes(kFormat);
  static constexpr int kStages = warp_stages(kClusters);

  __device__ uint32_t stage_of(unsigned index) const {
    return stage_ + index % kStages * stage_bytes(kFormat, params_.columns);
  }

  __device__ static const std::byte* first_band(const Matrices& matrices, int expert) {
    return matrices.weights + expert * matrices.group_bytes + matrices.bands_offset;
  }

  // Eight lanes copy a column. K's tail becomes zeros.
  template <bool kMayBeFirst>
  __device__ __forceinline__ void request(int index) const {
    if (index >= work_.chunks) return;
    const bool first = kMayBeFirst && index < work_.gate_up_chunks;
    const std::byte* const from = first ? gate_up_ + work_.k_chunk(index) * kChunkBytes
                                        : down_ + int64_t{work_.down_band(index)} * params_.down.band_bytes;
    const uint32_t stage = stage_of(index);
    if constexpr (kClusters) {
      if (elect_one()) {
        barrier_arrive_expecting(full_, kChunkBytes);
        copy_bulk(stage, from, kChunkBytes, full_, cache_policy(true));
      }
    } else {
#pragma unroll
      for (int start = 0; start < kChunkBytes; start += 32 * 16) {
        const int byte = start + 16 * lane();
        copy_16_bytes(stage + byte, from + byte, byte < kChunkBytes, false);
      }
    }
    if (!first) return;
    const int k = work_.k_chunk(index) * kChunkK + lane() % 8 * 8;
    copy_16_bytes(stage + kChunkBytes + lane() / 8 * kColumnBytes + lane() % 8 * 16, token_ + 2 * k,
                  lane() / 8 < columns_, k >= params_.hidden);
  }

  const Params& params_;
  const WarpWork<kBands>& work_;
  int columns_;
  uint32_t stage_;
  uint32_t full_;
  const std::byte* gate_up_;
  const std::byte* down_;
  const std::byte* token_;
};

}  // namespace blockscale::cuda::few
