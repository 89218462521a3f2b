// The main loop: decode in registers, and multiply. Half a chunk is decoded while the other half is on the tensor
// cores. Below about 64 slots the loop is bound by instruction issue, so each width has its own, unrolled over a stage.
#pragma once

#include "kernels/cuda/weights/band_decode.cuh"
#include "kernels/sm90/cta.cuh"
#include "kernels/sm90/fp8_decode.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace blockscale::sm90 {

// A thread's share of every task.
struct ThreadWork {
  int band;        // It is counted from the task's first band.
  int first_pair;  // This counts pairs of rows within that band.
  int k_part;
  uint32_t magnitudes = 0;  // The address of a fp8::MagnitudeTable, if the weights need one.
};

template <class C, int N>
__device__ __forceinline__ void clear(typename C::Accumulators& acc) {
#pragma unroll
  for (auto& pair : acc) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pin(pair[i] = 0);
  }
}

template <class C, int N, class Cursor = StageCursor<C>>
class MainLoop {
 public:
  __device__ MainLoop(const ThreadWork& work, Cursor& stage, typename C::Accumulators& acc)
      : work_(work), stage_(stage), acc_(acc) {}

  // It adds to the accumulators.
  __device__ __forceinline__ void run(int chunks) {
    if (chunks >= kStageChunks) run_whole_stages(chunks);
    if (kStageChunks > 1 && chunks > 0) run_short_stage(chunks);
#pragma unroll
    for (auto& pair : acc_) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) pin(pair[i]);  // Keeps the epilogue out of the wgmma region.
    }
    if constexpr (has_float_scales(C::kFormat)) multiply_by(units_.even, units_.odd);
  }

 private:
  static constexpr int kHalfSteps = kChunkSteps / 2;
  static constexpr int kStageChunks = C::stage_chunks(N);
  static_assert(kStageChunks > 0, "a stage must hold a chunk for every warpgroup");
  static constexpr int kTurns = kStageChunks / C::kKWays;  // This warp's chunks of a stage.

  __device__ __forceinline__ void run_whole_stages(int& chunks) {
    open_stage();
    load(0, 0);
    decode(0);
#pragma unroll 1
    do {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        issue(turn, 0);
        load(turn, 1);
        if (turn > 0) wgmma_wait<1>();
        decode(1);
        if (turn + 1 < kTurns) load(turn + 1, 0);
        issue(turn, 1);
        if (turn + 1 < kTurns) {
          wgmma_wait<1>();
          decode(0);
        }
      }
      const uint32_t finished = stage_.empty();
      stage_.advance();
      chunks -= kStageChunks;
      // Two things here steer ptxas. The decode sits in a branch, or it sinks below the last wait. And no wgmma is in
      // flight across the back edge, or a kernel with many widths has them all serialised (C7512).
      if (chunks >= kStageChunks) {
        open_stage();
        load(0, 0);
        wgmma_wait<1>();
        decode(0);
      }
      wgmma_wait<0>();
      barrier_arrive(finished);
    } while (chunks >= kStageChunks);
  }

  __device__ __forceinline__ void run_short_stage(int chunks) {
    open_stage();
#pragma unroll 1
    for (int turn = 0; turn * C::kKWays + work_.k_part < chunks; ++turn) {
      load(turn, 0);
      decode(0);
      issue(turn, 0);
      load(turn, 1);
      decode(1);
      issue(turn, 1);
      wgmma_wait<0>();
    }
    barrier_arrive(stage_.empty());
    stage_.advance();
  }

  __device__ __forceinline__ void open_stage() {
    tokens_ = swizzled_descriptor((stage_.data() + work_.k_part * C::slot_bytes(N)) / 16);
    weights_ =
        stage_.data() + kStageChunks * C::slot_bytes(N) + (work_.band * kStageChunks + work_.k_part) * C::kChunkBytes;
    stage_.wait_until_full();
  }

  // With FP8, each half is a chunk of the layout.
  __device__ __forceinline__ void load(int turn, int half) {
    const uint32_t chunk = weights_ + turn * C::kKWays * C::kChunkBytes;
    if constexpr (C::kFp8) {
      packed_.load(chunk + half * chunk_bytes(C::kFormat), work_.first_pair, work_.magnitudes);
    } else if (half == 0) {
      packed_.load(chunk, work_.first_pair);
    }
    if constexpr (has_float_scales(C::kFormat)) next_units_[half] = TileUnits::load(chunk, work_.first_pair, half);
  }

  __device__ __forceinline__ void decode(int half) {
#pragma unroll
    for (int step = half * kHalfSteps; step < (half + 1) * kHalfSteps; ++step) {
#pragma unroll
      for (int pair = 0; pair < C::kPairs; ++pair) {
        packed_.decode(pair, C::kFp8 ? step % kHalfSteps : step, fragments_[step][pair]);
#pragma unroll
        for (uint32_t& word : fragments_[step][pair]) pin(word);  // Ahead of the wgmma fence.
      }
    }
  }

  __device__ __forceinline__ void multiply_by(float even, float odd) {
#pragma unroll
    for (auto& pair : acc_) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) pin(pair[i] *= i % 4 < 2 ? even : odd);
    }
  }

  // No wgmma may be in flight while its accumulators change. The other warpgroups keep the tensor cores busy meanwhile.
  __device__ __forceinline__ void enter_tile(int half) {
    const TileUnits next = next_units_[half];
    // A warp has one tile, but ptxas needs the vote to know that it does not diverge.
    if (!__any_sync(~0U, next.even != units_.even || next.odd != units_.odd)) return;
    const float even = __fdividef(units_.even, next.even);
    const float odd = __fdividef(units_.odd, next.odd);
    units_ = next;
    wgmma_wait<0>();
#pragma unroll
    for (auto& pair : acc_) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) pin(pair[i]);
    }
    multiply_by(even, odd);
  }

  __device__ __forceinline__ void issue(int turn, int half) {
    if constexpr (has_float_scales(C::kFormat)) enter_tile(half);
    wgmma_fence();
#pragma unroll
    for (int step = half * kHalfSteps; step < (half + 1) * kHalfSteps; ++step) {
      // Adding to the whole descriptor takes one instruction. Making it from an address takes three.
      const uint64_t tokens = tokens_ + (turn * C::kKWays * C::slot_bytes(N) / 16 + 2 * step);
#pragma unroll
      for (int pair = 0; pair < C::kPairs; ++pair)
        Wgmma<N>::template run<C::kType, C::kFp8>(acc_[pair], fragments_[step][pair], tokens);
    }
    wgmma_commit();
  }

  const ThreadWork& work_;
  Cursor& stage_;
  typename C::Accumulators& acc_;
  uint64_t tokens_ = 0;
  uint32_t weights_ = 0;
  std::conditional_t<C::kFp8, fp8::PackedChunk<C::kFormat, C::kPairs>, PackedChunk<C::kFormat, C::kType, C::kPairs>>
      packed_{};
  TileUnits units_;
  TileUnits next_units_[2];  // For each half of a chunk.
  Fragment fragments_[kChunkSteps][C::kPairs]{};
};

}  // namespace blockscale::sm90
