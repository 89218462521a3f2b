// The warps that feed the others: one takes tasks and streams weights, four gather tokens, one publishes those, and one
// tells other CTAs what is finished. Only the token warps ever wait for another CTA, so weights run ahead.
#pragma once

#include "kernels/sm90/cta.cuh"

namespace blockscale::sm90 {

template <class C>
__device__ __forceinline__ void stream_task(const Params& params, const Task& task, const cuda::TokenTile& tile,
                                            typename C::TaskEntry& entry, StageCursor<C>& stage) {
  const Phase& phase = params.phases[task.phase];
  const cuda::GemmParams& product = phase.product;
  const uint64_t policy = cache_policy(tile.group_tiles == 1);
  const int bands = min(C::kBands, phase.bands - task.first_band);
  const int stage_chunks = C::stage_chunks(task.slots);
  const int weights_offset = stage_chunks * C::slot_bytes(task.slots);
  const std::byte* const group = product.weights + tile.group * product.group_bytes;
  const std::byte* from = group + phase.bands_offset + int64_t{task.first_band} * phase.band_bytes;
  constexpr int kBandTermBytes = kBandRows * sizeof(float);
  const int bias_bytes = product.has_bias ? bands * kBandTermBytes : 0;
  const int multiplier_bytes = C::kRowMultipliers ? bands * kBandTermBytes : int{sizeof(Header)};
  const int chunk_bytes = bands * C::kChunkBytes;

  for (int chunk = 0; chunk < phase.chunks;
       chunk += stage_chunks, stage.advance(), from += stage_chunks * C::kChunkBytes) {
    const int chunks = min(stage_chunks, phase.chunks - chunk);
    stage.wait_until_earlier_full(kStagesInFlight);
    stage.wait_until_empty();
    if (!elect_one()) continue;
    barrier_arrive_expecting(stage.full(), chunks * chunk_bytes + (chunk == 0 ? bias_bytes + multiplier_bytes : 0));
#pragma unroll 1
    for (int band = 0; band < bands; ++band) {
      copy_bulk(stage.data() + weights_offset + band * stage_chunks * C::kChunkBytes, from + band * phase.band_bytes,
                chunks * C::kChunkBytes, stage.full(), policy);
    }
    if (chunk != 0) continue;
    copy_bulk(shared_address(entry.multipliers),
              group + phase.multipliers_offset + (C::kRowMultipliers ? task.first_band * kBandTermBytes : 0),
              multiplier_bytes, stage.full(), cache_policy(false));
    if (bias_bytes != 0) {
      copy_bulk(shared_address(entry.biases), group + phase.biases_offset + task.first_band * kBandTermBytes,
                bias_bytes, stage.full(), policy);
    }
  }
}

// Tasks are taken by ticket, so every task that another waits for belongs to a CTA that is already running.
// The whole warp runs this, so that its state fits in uniform registers.
template <class C>
__device__ __forceinline__ void stream_weights(const Params& params, typename C::Shared& shared) {
  const auto next_task = [&] {
    uint32_t ticket = 0;
    take_ticket_if(threadIdx.x % 32 == 0, &params.list.counters->tickets, ticket);
    return ticket;
  };
  StageCursor<C> stage(shared);
  TaskCursor<C> tasks(shared);
  uint32_t number = next_task();
  const int32_t token_tiles = uniform(params.list.counters->tiles);
  for (; (number = uniform(static_cast<int>(number))) < task_count(params, token_tiles);
       number = next_task(), tasks.advance()) {
    const TaskPlace place = task_at(params, token_tiles, number);
    const cuda::TokenTile loaded = params.list.tiles[place.token_tile];
    const cuda::TokenTile tile{uniform(loaded.group), loaded.first_slot, uniform(loaded.slots),
                               uniform(loaded.group_tiles)};
    const Task task{.slots = tile.slots,
                    .phase = place.phase,
                    .first_band = place.row_tile * C::kBands,
                    .first_slot = tile.first_slot,
                    .token_tile = place.token_tile,
                    .group = tile.group};
    tasks.post(task);
    stream_task<C>(params, task, tile, tasks.entry(), stage);
  }
  tasks.post({});
}

// Eight threads copy a slot's 128 bytes of a chunk, into the swizzle. K's tail becomes zeros, since zero weights would
// not cancel a NaN. Rows past the tile's slots keep stale bytes: their accumulators are never stored.
//
// A copy holds its address registers for about 80 cycles. Left alone, ptxas gives every pass the same ones, and the
// tensor cores starve; so addresses are made a batch at a time.
template <class C, int kPasses>
__device__ __forceinline__ void gather_in_passes(const Phase& phase, const Task& task, StageCursor<C>& stage) {
  constexpr int kPassSlots = kTokenThreads / 8;
  constexpr int kBatch = 5;
  constexpr int kUnroll = C::kKWays;  // Chunks are used that many at a time.
  const cuda::GemmParams& product = phase.product;
  const int row = static_cast<int>(threadIdx.x % kTokenThreads / 8);
  const int piece = static_cast<int>(threadIdx.x % 8);
  const int stage_chunks = C::stage_chunks(uniform(task.slots));
  const int chunk_bytes = C::slot_bytes(uniform(task.slots));
  const bool in_last_pass = (kPasses - 1) * kPassSlots + row < task.slots;
  // An address is one multiply-add of two 32-bit factors: 16 times the row, and a 16th of the stride.
  const std::byte* from = product.input + 16 * piece;
  const auto stride_16 = static_cast<uint32_t>(product.input_stride_bytes / 16);
  uint32_t rows_16[kPasses];
  if (product.input_rows != nullptr) {
    const int32_t* const rows = product.input_rows + task.first_slot + row;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      rows_16[pass] = 16 * (pass + 1 < kPasses || in_last_pass ? rows[pass * kPassSlots] : 0);
  } else {
    from += (task.first_slot + row) * product.input_stride_bytes;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) rows_16[pass] = 16 * pass * kPassSlots;
  }

  for (int k_left = phase.input_halves; k_left > 0; stage.advance()) {
    uint32_t to = stage.data() + row * kTokenChunkBytes + (piece ^ row % 8) * 16;
    const int k_left_after = max(k_left - stage_chunks * kChunkK, 0);
    stage.wait_until_empty();
#pragma unroll 1
    do {
      const uint32_t stride_now = stride_16 + zero_from(high_word(from));  // Hoisted, the products would spill.
      const int k_taken = kUnroll == 1 ? kChunkK : min(k_left - k_left_after, kUnroll * kChunkK);
#pragma unroll
      for (int first = 0; first < kPasses; first += kBatch) {
        const int count = min(kBatch, kPasses - first);
        const std::byte* sources[kBatch];
        uint32_t high_words = 0;
#pragma unroll
        for (int i = 0; i < count; ++i) {
          sources[i] = offset_by(from, rows_16[first + i], stride_now);
          high_words |= high_word(sources[i]);
        }
        if (kPasses > 1) to += zero_from(high_words);  // Every address before the first copy.
#pragma unroll
        for (int chunk = 0; chunk < kUnroll; ++chunk) {
#pragma unroll
          for (int i = 0; i < count; ++i) {
            const bool copies = (first + i + 1 < kPasses || in_last_pass) && (chunk == 0 || chunk * kChunkK < k_taken);
            copy_16_bytes(to + chunk * chunk_bytes + (first + i) * kPassSlots * kTokenChunkBytes,
                          sources[i] + chunk * kTokenChunkBytes, copies, chunk * kChunkK + 8 * piece >= k_left);
          }
        }
      }
      to += kUnroll * chunk_bytes;
      from += 2 * k_taken;
      k_left -= k_taken;
    } while (k_left > k_left_after);
    barrier_arrive_after_copies(stage.gathered());
  }
}

template <class C>
__device__ __forceinline__ void gather_slots(const Phase& phase, const Task& task, StageCursor<C>& stage) {
  constexpr int kPassSlots = kTokenThreads / 8;
  cuda::with_constant<1, ceil_div(C::kMaxSlots, kPassSlots)>(
      ceil_div(uniform(task.slots), kPassSlots),
      [&](auto passes) { gather_in_passes<C, passes()>(phase, task, stage); });
}

template <class C>
__device__ __forceinline__ void gather_tokens(const Params& params, typename C::Shared& shared) {
  StageCursor<C> stage(shared);
  int32_t acquired_tile = -1;
  for (TaskCursor<C> tasks(shared); uniform(tasks.wait_until_posted()); tasks.advance()) {
    const Task& task = tasks.entry().task;
    if (task.phase == 1 && task.token_tile != acquired_tile) {
      acquired_tile = task.token_tile;
      counter_acquire(params.list.progress + acquired_tile, params.phases[0].tasks);
    }
    gather_slots<C>(params.phases[uniform(task.phase)], task, stage);
  }
  wait_for_copies();
}

// The tensor cores may read what cp.async wrote only after a proxy fence. It would stall a multiplying warp at every
// stage, so this warp runs it for them.
template <class C>
__device__ __forceinline__ void publish_tokens(const Params& params, typename C::Shared& shared) {
  StageCursor<C> stage(shared);
  for (TaskCursor<C> tasks(shared); uniform(tasks.wait_until_posted()); tasks.advance()) {
    const Task& task = tasks.entry().task;
    const int stage_chunks = C::stage_chunks(uniform(task.slots));
    for (int left = params.phases[uniform(task.phase)].chunks; left > 0; left -= stage_chunks, stage.advance()) {
      barrier_wait(stage.gathered(), stage.parity());
      fence_async_proxy();
      __syncwarp();
      barrier_arrive(stage.full(), threadIdx.x % 32 == 0);
    }
  }
}

template <class C>
__device__ __forceinline__ void load_slot_scales(const Params& params, const TaskCursor<C>& tasks) {
  const Task& task = tasks.entry().task;
  const int32_t* const rows = params.phases[0].product.input_rows;
#pragma unroll 1
  for (auto slot = static_cast<int>(threadIdx.x % 32); slot < task.slots; slot += 32) {
    if (task.phase == 1) {
      tasks.entry().slot_scales[slot] = params.phases[0].product.epilogue.code_scale;
      continue;
    }
    const int32_t row = rows != nullptr ? rows[task.first_slot + slot] : task.first_slot + slot;
    copy_4_bytes(shared_address(tasks.entry().slot_scales + slot), params.scales.rows + row);
  }
  wait_for_copies();
  tasks.mark_lane_scaled();
}

// A release waits until the CTA's stores have reached L2. This warp does that in place of the multiplying ones.
template <class C>
__device__ __forceinline__ void retire_tasks(const Params& params, typename C::Shared& shared) {
  for (TaskCursor<C> tasks(shared); uniform(tasks.wait_until_posted()); tasks.advance()) {
    const Task task = tasks.entry().task;
    if constexpr (C::kFp8) load_slot_scales<C>(params, tasks);
    tasks.wait_until_done();
    tasks.retire();
    __syncwarp();
    if (task.phase == 0 && params.phases[1].tasks != 0 && elect_one())
      counter_release(params.list.progress + task.token_tile);
  }
}

}  // namespace blockscale::sm90
