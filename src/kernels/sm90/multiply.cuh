// The main loop: decode FP4 in registers, and multiply.
#pragma once

#include "kernels/sm90/block.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace blockscale::sm90 {

// What one thread holds of one chunk.
template <class C>
struct PackedChunk {
  static constexpr int kScaleWords = pair_scale_bytes(C::kFormat) / 4;
  uint32_t codes[C::kPairs][kChunkSteps];
  uint32_t scales[C::kPairs * kScaleWords];

  __device__ void load(uint32_t chunk, int first_pair) {
#pragma unroll
    for (int pair = 0; pair < C::kPairs; ++pair) {
      load_shared<kChunkSteps>(codes[pair], chunk + codes_offset(first_pair + pair, static_cast<int>(threadIdx.x % 4)));
    }
    load_shared<C::kPairs * kScaleWords>(scales, chunk + scales_offset(C::kFormat, first_pair));
  }

  __device__ void decode(int pair, int step, Fragment& fragment) const {
    const int block = step * 16 / block_size(C::kFormat);
    const uint32_t factors = spread_scales<C::kFormat, C::kType>(scales[pair * kScaleWords + block / 2], block % 2);
    const auto elements = spread_codes<C::kType>(codes[pair][step]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment[i] = multiply_pair<C::kType>(elements[i], factors, i % 2);
      pin(fragment[i]);  // Ahead of the wgmma fence.
    }
  }
};

// A warp's share of a task: every k_ways-th chunk of one band.
struct Share {
  int chunks;
  int stage_chunks;
  int k_ways;
  int tokens_offset;   // In a stage, of its first chunk.
  int weights_offset;  // Likewise.
  int first_pair;      // The thread's, in the band.
};

// Half a chunk is decoded while the other half is on the tensor cores.
template <class C, int N>
__device__ __forceinline__ void multiply(const Share& share, StageCursor<C>& stage, typename C::Sums& sums) {
  constexpr int kHalfSteps = kChunkSteps / 2;
  PackedChunk<C> packed;
  Fragment fragments[kChunkSteps][C::kPairs];
  uint32_t tokens_16 = 0;
  uint32_t weights = 0;
  int left = share.chunks;
  int left_after_stage = 0;

  const auto open_stage = [&] {
    stage.wait_until_full();
    tokens_16 = (stage.data() + share.tokens_offset) / 16;
    weights = stage.data() + share.weights_offset;
    left_after_stage = max(left - share.stage_chunks, 0);
    fence_async_proxy();  // The tokens came by cp.async.
  };
  const auto decode = [&](int half) {
    if (half == 0) packed.load(weights, share.first_pair);
#pragma unroll
    for (int step = half * kHalfSteps; step < (half + 1) * kHalfSteps; ++step) {
#pragma unroll
      for (int pair = 0; pair < C::kPairs; ++pair) packed.decode(pair, step, fragments[step][pair]);
    }
  };
  const auto issue = [&](int half) {
    wgmma_fence();
#pragma unroll
    for (int step = half * kHalfSteps; step < (half + 1) * kHalfSteps; ++step) {
#pragma unroll
      for (int pair = 0; pair < C::kPairs; ++pair) {
        Wgmma<N>::template run<C::kType>(sums[pair], fragments[step][pair], swizzled_descriptor(tokens_16 + 2 * step));
      }
    }
    wgmma_commit();
  };

  open_stage();
  decode(0);
#pragma unroll 1
  do {
    issue(0);
    decode(1);
    issue(1);
    wgmma_wait<1>();
    const uint32_t empty = stage.empty();
    const bool ends_stage = --left == left_after_stage;
    tokens_16 += share.k_ways * N * kTokenChunkBytes / 16;
    weights += share.k_ways * C::kChunkBytes;
    if (ends_stage) stage.next();
    // Two things here steer ptxas. The decode sits in its own branch, or it sinks below the wait. And no wgmma is in
    // flight across the back edge, or a kernel with many widths has them all serialised (C7512).
    if (left != 0) {
      if (ends_stage) open_stage();
      decode(0);
    }
    wgmma_wait<0>();
    barrier_arrive(empty, ends_stage && threadIdx.x % 32 == 0);
  } while (left != 0);
}

// Runs the narrowest MMA that holds the slots, found by bisection.
template <class C, int kLowest = cuda::kSlotStep, int kHighest = C::kMaxSlots>
__device__ __forceinline__ void multiply_narrowest(int slots, const Share& share, StageCursor<C>& stage,
                                                   typename C::Sums& sums) {
  constexpr int kMiddle = (kLowest + kHighest) / 2 / cuda::kSlotStep * cuda::kSlotStep;
  if constexpr (kLowest == kHighest) {
    multiply<C, kLowest>(share, stage, sums);
  } else if (slots <= kMiddle) {
    multiply_narrowest<C, kLowest, kMiddle>(slots, share, stage, sums);
  } else {
    multiply_narrowest<C, kMiddle + cuda::kSlotStep, kHighest>(slots, share, stage, sums);
  }
}

}  // namespace blockscale::sm90
