// The warpgroup that feeds the others: a thread takes jobs and streams weights, two warps gather tokens, and a thread
// tells other blocks what is finished. Only the token warps ever wait for another block, so weights run ahead.
#pragma once

#include "kernels/sm90/block.cuh"

namespace blockscale::sm90 {

template <class C>
__device__ __forceinline__ void stream_task(const Phase& phase, const Task& task, const cuda::TokenTile& tile,
                                            typename C::TaskSlot& slot, StageCursor<C>& stage) {
  const cuda::Product& product = phase.product;
  const uint64_t policy = cache_policy(tile.group_tiles == 1);
  const int band_stride = phase.chunks * C::kChunkBytes;
  const int weights_offset = task.stage_chunks * round_up(task.slots, cuda::kSlotStep) * kTokenChunkBytes;
  const std::byte* const group = product.weights + tile.group * product.group_bytes;
  const std::byte* from = group + bands_offset(product.rows, product.has_bias) + int64_t{task.first_band} * band_stride;
  constexpr int kBandBiasBytes = kBandRows * sizeof(float);
  const int bias_bytes = product.has_bias ? task.bands * kBandBiasBytes : 0;

  for (int chunk = 0; chunk < phase.chunks; chunk += task.stage_chunks, stage.next()) {
    const int bytes = min(task.stage_chunks, phase.chunks - chunk) * C::kChunkBytes;
    stage.wait_until_empty();
    barrier_arrive_expecting(stage.full(), task.bands * bytes + (chunk == 0 ? bias_bytes + int{sizeof(Header)} : 0));
#pragma unroll 1
    for (int band = 0; band < task.bands; ++band) {
      copy_bulk(stage.data() + weights_offset + band * task.stage_chunks * C::kChunkBytes, from + band * band_stride,
                bytes, stage.full(), policy);
    }
    from += bytes;
    if (chunk != 0) continue;
    copy_bulk(shared_address(&slot.header), group, sizeof(Header), stage.full(), cache_policy(false));
    if (bias_bytes != 0) {
      copy_bulk(shared_address(slot.biases), group + kHeaderBytes + task.first_band * kBandBiasBytes, bias_bytes,
                stage.full(), policy);
    }
  }
}

// Jobs are taken by ticket, so every job that another waits for belongs to a block that is already running. A dense
// GEMM has no such waits, and no workspace for a counter: it deals its jobs round-robin.
template <class C>
__device__ __forceinline__ void stream_weights(const Params& params, typename C::Shared& shared) {
  const cuda::Schedule& schedule = params.schedule;
  const auto next_job = [&](uint32_t if_dense) {
    return schedule.is_dense() ? if_dense : atomicAdd(&schedule.list.counters->tickets, 1);
  };
  StageCursor<C> stage(params, shared);
  TaskCursor<C> tasks(shared);
  uint32_t number = next_job(blockIdx.x);
  const int32_t token_tiles = schedule.tile_count();
  for (; number < job_count(params, token_tiles); number = next_job(number + gridDim.x)) {
    const Job job = job_at(params, token_tiles, number);
    const cuda::TokenTile tile = schedule.tile(job.token_tile, token_tiles);
    const Phase& phase = params.phases[job.phase];
    const int32_t end_band = min(job.first_band + phase.job_bands, phase.bands);
    Task task{.slots = tile.slots,
              .phase = job.phase,
              .stage_chunks = stage_chunks(params.stage_bytes, C::kFormat, phase, tile.slots),
              .first_slot = tile.first_slot,
              .first_band = job.first_band,
              .token_tile = job.token_tile};
    for (; task.first_band < end_band; task.first_band += phase.task_bands, tasks.next()) {
      task.bands = min(phase.task_bands, end_band - task.first_band);
      tasks.post(task);
      stream_task<C>(phase, task, tile, tasks.slot(), stage);
    }
  }
  tasks.post({});
}

// Eight threads copy a slot's 128 bytes of a chunk, into the swizzle. K's tail becomes zeros, since zero weights would
// not cancel a NaN. Rows past the tile's slots keep stale bytes: their sums are never stored.
template <class C>
__device__ __forceinline__ void gather_tokens(const Params& params, typename C::Shared& shared) {
  constexpr int kPasses = C::kMaxSlots / cuda::kSlotStep;
  static_assert(kTokenThreads == 8 * cuda::kSlotStep);
  const int row = static_cast<int>(threadIdx.x % kTokenThreads / 8);
  const int piece = static_cast<int>(threadIdx.x % 8);
  StageCursor<C> stage(params, shared);
  int32_t acquired_tile = -1;
  for (TaskCursor<C> tasks(shared); tasks.wait_until_posted(); tasks.next()) {
    const Task& task = tasks.slot().task;
    const cuda::Product& product = params.phases[uniform(task.phase)].product;
    const int slots = uniform(task.slots);
    const int stage_chunks = uniform(task.stage_chunks);
    const int slots_left = slots - row;
    // An address is one multiply-add of two 32-bit factors: 16 times the row, and a 16th of the stride.
    const std::byte* from = product.input + 16 * piece;
    const auto stride_16 = static_cast<uint32_t>(product.input_stride_bytes / 16);
    uint32_t rows_16[kPasses];
    if (product.input_rows != nullptr) {
      const int32_t* const rows = product.input_rows + task.first_slot + row;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) rows_16[pass] = 16 * (8 * pass < slots_left ? rows[8 * pass] : 0);
    } else {
      from += (task.first_slot + row) * product.input_stride_bytes;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) rows_16[pass] = 16 * 8 * pass;
    }
    if (task.phase == 1 && task.token_tile != acquired_tile) {
      acquired_tile = task.token_tile;
      counter_acquire(params.schedule.list.progress + acquired_tile, params.phases[0].tasks());
    }

    const int total_k = product.k;
    for (int k = 0; k < total_k; stage.next()) {
      stage.wait_until_empty();
      uint32_t to = stage.data() + row * kTokenChunkBytes + (piece ^ row) * 16;
      const int stage_end = min(k + stage_chunks * kChunkK, total_k);
#pragma unroll 1
      for (; k < stage_end; k += kChunkK, from += kTokenChunkBytes, to += round_up(slots, 8) * kTokenChunkBytes) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          if (pass % 6 == 2 && 8 * pass >= slots) break;  // Few exits: each basic block costs three idle loads.
          pin(rows_16[pass]);  // Hoisted out of the loop, the addresses would not fit in the registers.
          copy_16_bytes(to + pass * kSwizzleBytes, from + uint64_t{rows_16[pass]} * stride_16, 8 * pass < slots_left,
                        k + 8 * piece >= total_k);
        }
      }
      barrier_arrive_after_copies(stage.full());
    }
  }
  wait_for_copies();
}

// A release waits until the block's stores have reached L2. This thread does that in place of the multiplying warps.
template <class C>
__device__ __forceinline__ void retire_tasks(const Params& params, typename C::Shared& shared) {
  for (TaskCursor<C> tasks(shared); tasks.wait_until_posted(); tasks.next()) {
    const Task task = tasks.slot().task;
    tasks.wait_until_done();
    tasks.retire();
    if (task.phase == 0 && params.phases[1].jobs != 0) counter_release(params.schedule.list.progress + task.token_tile);
  }
}

}  // namespace blockscale::sm90
