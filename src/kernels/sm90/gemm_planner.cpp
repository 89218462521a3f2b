#include "kernels/sm90/gemm_planner.h"

#include <cmath>
#include <limits>
#include <random>
#include <tuple>

#include "base/limits.h"
#include "kernels/cost.h"
#include "kernels/cuda/common/tensor_maps.h"
#include "kernels/recent.h"
#include "kernels/sm90/costs.h"

namespace blockscale::sm90::gemm {
namespace {

constexpr int64_t kLeastStreamedRows = 65;
// Order multiplies a CTA's number by the chunks of two waves.
static_assert(kMaxDimension / kChunkK * 2 * HandOver::kMostCtas * HandOver::kMostCtas < int64_t{1} << 31);

// How many clusters run at once. One of more than two CTAs must fit within a group of SMs. Those are an H100's and an
// H200's here, and eight more SMs lie outside them. The device is not asked, since then two cards of one model could
// add in different orders.
int64_t cluster_room(const Device& device, int ctas_per_sm, int ctas) {
  constexpr std::array kGroupSms{8, 16, 16, 16, 16, 16, 18, 18};
  constexpr int kChipSms = 132;
  if (ctas <= 2) return std::max(device.cores * ctas_per_sm / ctas, 1);
  int clusters = 0;
  for (const int sms : kGroupSms) clusters += sms * ctas_per_sm / ctas;
  return std::max(clusters * device.cores / kChipSms, 1);
}

int64_t task_count(const Tiling& tiling, const Cut& cut, const Problem& problem) {
  return ceil_div(problem.m, cut.tile_slots) * tasks_per_tile(tiling, problem.n);
}

// Whole waves stay whole. If the last has too many tasks to split, all are split, and the hardware deals them out.
int64_t whole_tasks(int64_t tasks, int64_t clusters, int ctas) {
  const int64_t last_wave = tasks % (clusters * ctas);
  return last_wave <= clusters ? tasks - last_wave : 0;
}

int32_t chunk_count(const Tiling& tiling, const Problem& problem) {
  return ceil_div(input_halves(tiling, problem.format, problem.k), kChunkK);
}

struct Stream {
  int32_t tasks;
  int32_t ctas;
};

// The last whole wave, if there is one, is streamed too. Then a task has at most one helper, whose sums arrive long
// before their use.
Stream stream_of(int64_t tasks, int32_t chunks, const Device& device) {
  const int ctas = std::min(device.cores, HandOver::kMostCtas);
  const auto streamed = static_cast<int32_t>(tasks < ctas ? tasks : ctas + tasks % ctas);
  return {streamed, std::min(ctas, streamed * chunks)};
}

// What the busiest SM does, which sets the time.
struct SmWork {
  double chunks;
  double end_cycles;       // Those of all its tasks' ends,
  double last_end_cycles;  // and of the last one's.
  double last_stores;      // It stores this part of its last task.
  double ctas_at_once = 1;
};

double task_end_cycles(double band_slots, const Costs& costs) {
  return costs.gemm_task + costs.gemm_store_per_slot * band_slots;
}

SmWork work_in_clusters(const Tiling& tiling, const Cut& cut, const Problem& problem, const Device& device) {
  const Costs& costs = costs_of(device);
  const int ctas = cut.cluster_ctas;
  const int64_t tasks = task_count(tiling, cut, problem);
  const int64_t clusters = cluster_room(device, tiling.ctas_per_sm, ctas);
  const int64_t whole = ctas > 1 ? whole_tasks(tasks, clusters, ctas) : tasks;
  // CTAs share an SM only once they no longer fit apart, and then any two may meet. SMs come in pairs, and an odd
  // cluster that leaves one of a pair to the next does not stay apart.
  const int64_t most_apart = cluster_room(device, 1, ctas > 1 ? round_up(ctas, 2) : 1) * ctas;
  const auto on_busiest_sm = [&](int64_t pieces) {
    return static_cast<double>(ceil_div(pieces, clusters * ctas) * (pieces <= most_apart ? 1 : tiling.ctas_per_sm));
  };
  const double sm_tasks = on_busiest_sm(whole);
  const double sm_parts = on_busiest_sm((tasks - whole) * ctas);
  const double at_once = std::min<double>(sm_tasks + sm_parts, tiling.ctas_per_sm);

  const int32_t chunks = chunk_count(tiling, problem);
  const double band_slots = tiling.bands() * cut.tile_slots;
  const double task_end = task_end_cycles(band_slots, costs);
  const double part_end = costs.gemm_task + costs.split_task + costs.split_per_cta * ctas +
                          costs.send_per_slot * band_slots * (ctas - 1) / ctas;
  const double later_waves = std::max(std::ceil(sm_parts / tiling.ctas_per_sm) - 1, 0.0);
  return {.chunks = sm_tasks * chunks + sm_parts * ceil_div(chunks, ctas),
          .end_cycles = (sm_tasks * task_end + sm_parts * part_end + later_waves * costs.later_wave_start) / at_once,
          .last_end_cycles = sm_parts > 0 ? part_end : task_end,
          .last_stores = sm_parts > 0 ? 1.0 / ctas : 1,
          .ctas_at_once = at_once};
}

SmWork work_in_stream(const Tiling& tiling, const Cut& cut, const Problem& problem, const Device& device) {
  const Costs& costs = costs_of(device);
  const int64_t tasks = task_count(tiling, cut, problem);
  const int32_t chunks = chunk_count(tiling, problem);
  const Stream stream = stream_of(tasks, chunks, device);
  const double band_slots = tiling.bands() * cut.tile_slots;
  const int helpers = ceil_div(stream.ctas, stream.tasks);
  const double task_end = task_end_cycles(band_slots, costs);
  const double last_end = task_end + helpers * (costs.take_over + costs.take_over_per_slot * band_slots);
  const double hand_on = costs.hand_on + costs.hand_on_per_slot * band_slots;
  // CTAs at different places in K no longer share their loads from L2.
  const double unshared = costs.stream_extra * stream.tasks * chunks / stream.ctas;
  return {.chunks = static_cast<double>(ceil_div(tasks * chunks, stream.ctas)) + unshared,
          .end_cycles = static_cast<double>(ceil_div(tasks, stream.ctas) - 1) * task_end + hand_on + last_end,
          .last_end_cycles = last_end,
          .last_stores = 1};
}

double dense_us(const Tiling& tiling, const Cut& cut, const Problem& problem, const Device& device) {
  const Costs& costs = costs_of(device);
  const SmWork work = (cut.cluster_ctas == kStreamK ? work_in_stream : work_in_clusters)(tiling, cut, problem, device);
  const int warpgroups = tiling.warpgroups * static_cast<int>(work.ctas_at_once);
  const double chunk =
      tiling.bands() * chunk_cycles(tiling, problem.format, cut.tile_slots, warpgroups, costs) +
      costs.gemm_stage / work.ctas_at_once / Memory{tiling, problem.format}.stage_chunks(cut.tile_slots);
  const double band_slots = tiling.bands() * cut.tile_slots;
  const double mean_chunks =
      static_cast<double>(task_count(tiling, cut, problem)) * chunk_count(tiling, problem) / device.cores;
  // CTAs that could stay apart are placed while the kernel before still runs, so some meet all the same.
  const double meeting = work.ctas_at_once < tiling.ctas_per_sm ? costs.meeting_per_slot * band_slots : 0;
  const double cycles =
      work.chunks * (chunk + meeting) + work.end_cycles + costs.power_per_slot * mean_chunks * band_slots;
  // The first stage's wait, and the last task's stores, overlap nothing.
  const double last_store = costs.last_store_per_slot * band_slots * work.last_stores;
  const double launch_us = tiling.ctas_per_sm == 1
                               ? costs.gemm_launch_us
                               : costs.skinny_launch_us + costs.skinny_us_per_cta * work.ctas_at_once;
  const double quantize_us = problem.input_quant != InputQuant::kAsGiven ? costs.quantize_us / 2 : 0;
  const double bytes = packed_bytes(problem, static_cast<double>(problem.n * problem.k));
  // DRAM idles from the last stage until the next kernel's first, unless that one finds half of each SM free.
  const double end_us = work.last_end_cycles / device.rates.sm_cycles_per_us;
  const double idle_us =
      work.ctas_at_once < tiling.ctas_per_sm ? 0 : costs.gemm_idle_dram_us + costs.idle_end_share * end_us;
  return time_us({.sm_cycles = cycles,
                  .dram_bytes = costs.gemm_dram_factor * bytes + idle_us * device.rates.dram_bytes_per_us,
                  .latency_us = launch_us + quantize_us + last_store / device.rates.sm_cycles_per_us},
                 device.rates);
}

uint64_t raised_flag() {
  static const uint64_t kDrawn = [] {
    std::random_device source;
    return std::uniform_int_distribution<uint64_t>(1)(source);
  }();
  return kDrawn;
}

Cut recent_cut(const Tiling& tiling, Splits splits, const Problem& problem, const Device& device) {
  const std::tuple key{tiling.warpgroups,
                       tiling.k_ways,
                       tiling.ctas_per_sm,
                       tiling.max_slots,
                       tiling.fp8,
                       splits,
                       problem.op,
                       problem.format,
                       problem.m,
                       problem.n,
                       problem.k,
                       device.ordinal,
                       device.cores,
                       device.tuning.tile_slots,
                       device.tuning.cluster_ctas};
  thread_local Recent<std::remove_const_t<decltype(key)>, Cut> cuts;
  return cuts.get(key, [&] { return best_cut(tiling, splits, problem, device); });
}

}  // namespace

int64_t hand_over_bytes(const Tiling& tiling, Splits splits, const Problem& problem) {
  if (splits == Splits::kNever || tiling.ctas_per_sm > 1 || problem.m < kLeastStreamedRows) return 0;
  return HandOver::bytes(tiling, std::min<int64_t>(round_up(problem.m, tiling.slot_step()), tiling.max_slots));
}

Order order_of(const Tiling& tiling, const Cut& cut, const Problem& problem, const Device& device) {
  const int32_t chunks = chunk_count(tiling, problem);
  const int64_t tasks = task_count(tiling, cut, problem);
  Order order{.row_tiles = Divisor(tasks_per_tile(tiling, problem.n)), .chunks = Divisor(chunks)};
  if (cut.cluster_ctas == kStreamK) {
    const Stream stream = stream_of(tasks, chunks, device);
    order.ctas = Divisor(stream.ctas);
    order.streamed_chunks = Divisor(stream.tasks * chunks);
    order.whole_tasks = static_cast<uint32_t>(tasks - stream.tasks);
    order.streams = true;
    return order;
  }
  order.cluster_ctas = Divisor(cut.cluster_ctas);
  const int64_t clusters = cluster_room(device, tiling.ctas_per_sm, cut.cluster_ctas);
  const int64_t wave = clusters * cut.cluster_ctas;
  if (problem.op != Op::kGemm) {
    order.ctas = Divisor(wave);
    return order;
  }
  order.whole_tasks =
      static_cast<uint32_t>(cut.cluster_ctas > 1 ? whole_tasks(tasks, clusters, cut.cluster_ctas) : tasks);
  order.ctas = Divisor(order.whole_tasks != 0 ? std::min(wave, tasks) : tasks * cut.cluster_ctas);
  return order;
}

Cut best_cut(const Tiling& tiling, Splits splits, const Problem& problem, const Device& device) {
  if (problem.op != Op::kGemm) return {tiling.max_slots, 1, estimate_us(tiling, problem, device)};
  const Tuning& forced = device.tuning;
  const int step = tiling.slot_step();
  const int most_ctas = splits == Splits::kNever ? 1 : kMostClusterCtas;
  const bool may_stream = hand_over_bytes(tiling, splits, problem) != 0;
  Cut best{.us = std::numeric_limits<double>::infinity()};
  const auto consider = [&](int32_t slots) {
    const auto split_by = [&](int32_t ctas) {
      const double us = dense_us(tiling, {slots, ctas}, problem, device);
      if (us < best.us) best = {slots, ctas, us};
    };
    if (forced.cluster_ctas == kStreamK) return split_by(may_stream ? kStreamK : 1);
    if (forced.cluster_ctas != 0) return split_by(std::min(forced.cluster_ctas, most_ctas));
    if (may_stream) split_by(kStreamK);
    for (int ctas = 1; ctas <= most_ctas; ++ctas) split_by(ctas);
  };
  if (forced.tile_slots != 0) {
    consider(static_cast<int32_t>(round_up(std::min<int64_t>({forced.tile_slots, tiling.max_slots, problem.m}), step)));
    return best;
  }
  // Each count of tiles has one width worth trying: the least that holds the rows.
  for (int64_t tiles = ceil_div(problem.m, tiling.max_slots);;) {
    const auto slots = static_cast<int32_t>(round_up(ceil_div(problem.m, tiles), step));
    consider(slots);
    if (slots == step) return best;
    tiles = ceil_div(problem.m, slots - step);
  }
}

Params plan_launch(const Tiling& tiling, Splits splits, const cuda::GemmChain& work, const Problem& problem,
                   const Device& device) {
  const cuda::GemmParams& product = work.products[0];
  const bool dense = work.schedule.is_dense();
  const Cut cut = recent_cut(tiling, splits, problem, device);
  const Memory memory{tiling, problem.format};
  Params params{.phase = plan_phase(tiling, product, problem.format),
                .schedule = work.schedule,
                .order = order_of(tiling, cut, problem, device),
                .hand_over = {work.scratch, raised_flag()},
                .slot_scales = work.scales.rows,
                .box_slots = dense ? cut.tile_slots : kGroupBoxSlots};
  if (dense) {
    params.schedule.dense_tile_slots = cut.tile_slots;
    params.dense_tiles = params.schedule.tile_count();
  }

  // A box would overwrite the next group's rows.
  const bool has_whole_tasks = cut.cluster_ctas <= 1 || params.order.whole_tasks != 0;
  params.stores_boxes = dense && has_whole_tasks && tiling.k_ways == 1 && product.takes_stores_of(16);
  const int output_bytes = params.stores_boxes || tiling.k_ways > 1 ? memory.output_bytes(cut.tile_slots) : 0;
  params.ring_offset = memory.head_bytes() + output_bytes;
  for (int width = params.box_slots; width <= cut.tile_slots; width += params.box_slots) {
    params.stage_chunks[width / cuda::kSlotStep] = static_cast<uint8_t>(memory.stage_chunks(width));
    params.stage_bytes = std::max(params.stage_bytes, memory.stage_bytes(width));
  }
  params.stages = memory.stages_beside(output_bytes, params.stage_bytes);

  params.input = cuda::box_map(
      {product.input, product.input_count, int64_t{2} * params.phase.input_halves, product.input_stride_bytes},
      params.box_slots, kTokenChunkBytes, device);
  if (params.stores_boxes) {
    params.output =
        cuda::box_map({product.output, product.input_count, int64_t{2} * product.rows, product.output_stride_bytes},
                      cut.tile_slots / memory.output_rounds(cut.tile_slots), kOutputLineBytes, device);
  }
  return params;
}

}  // namespace blockscale::sm90::gemm
