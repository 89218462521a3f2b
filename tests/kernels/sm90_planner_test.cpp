// The Hopper back end's index arithmetic and its choices. Nothing here needs a GPU.
#include <gtest/gtest.h>

#include <map>
#include <set>
#include <tuple>

#include "kernels/sm90/gemm_planner.h"

namespace blockscale::sm90 {
namespace {

TEST(TokenTiles, AreAsFewAsHoldAGroupAndNeverMoreThanTheListHasRoomFor) {
  for (const int most : {16, 32, 80, 160}) {
    for (int slots = 1; slots < 2000; ++slots) {
      const int each = cuda::even_tile_slots(slots, most);
      ASSERT_LE(each, most);
      ASSERT_EQ(each % cuda::kSlotStep, 0);
      ASSERT_EQ(ceil_div(slots, each), ceil_div(slots, most));
      ASSERT_LE(7 * ceil_div(slots, each), cuda::most_tiles(int64_t{7} * slots, 7, most));
    }
  }
}

TEST(Sm90Tasks, CoverEveryTileOnceAndFinishGateUpFirst) {
  Params params{};
  params.phases[0].tasks = 5;
  params.phases[1].tasks = 3;
  std::set<std::tuple<int, int, int>> seen;
  for (uint32_t number = 0; number < task_count(params, 4); ++number) {
    const TaskPlace place = task_at(params, 4, number);
    EXPECT_EQ(place.phase, number < 20 ? 0 : 1);
    EXPECT_LT(place.token_tile, 4);
    EXPECT_LT(place.row_tile, params.phases[place.phase].tasks);
    seen.emplace(place.phase, place.token_tile, place.row_tile);
  }
  EXPECT_EQ(seen.size(), 32);
}

TEST(Sm90CostModel, WidensTheTileAsAnExpertGetsMoreTokens) {
  const Device device = nominal_device(kSm90);
  const auto layer = [](int64_t tokens) {
    return Problem{.op = Op::kMoe, .m = tokens, .n = 1536, .k = 4096, .groups = 128, .top_k = 8};
  };
  EXPECT_LT(few_tokens_estimate_us(layer(1), 1, device), estimate_us(kMiddle, layer(1), device));
  EXPECT_LT(estimate_us(kMiddle, layer(512), device), estimate_us(kNarrow, layer(512), device));
  EXPECT_LT(estimate_us(kWide, layer(8192), device), estimate_us(kMiddle, layer(8192), device));
}

TEST(Sm90Divisor, IsExactBelowTwoToTheThirtyFirst) {
  for (const uint32_t value : {1U, 2U, 3U, 5U, 7U, 8U, 40U, 641U, 16383U, 16384U}) {
    const gemm::Divisor divisor(value);
    for (uint32_t offset = 0; offset < 40'000; ++offset) {
      for (const uint32_t number : {offset, (1U << 31) - 1 - offset})
        ASSERT_EQ(divisor.quotient(number), number / value);
    }
  }
}

TEST(Sm90GemmTasks, CoverEveryChunkOfEveryTileOnce) {
  for (const Tiling& tiling : {gemm::kWidest, gemm::kSquare, gemm::kSkinny}) {
    for (const auto& [m, n] : {std::pair{1, 64}, {64, 5120}, {96, 25600}, {1000, 5120}, {224, 5376}}) {
      for (int32_t ctas = 1; ctas <= gemm::kMostClusterCtas; ++ctas) {
        const Problem problem{.m = m, .n = n, .k = 5 * kChunkK};
        const gemm::Order order = gemm::order_of(tiling, {32, ctas}, problem, nominal_device(kSm90));
        const int32_t tiles = ceil_div(m, 32);
        ASSERT_EQ(order.ctas.value() % ctas, 0);
        std::map<std::pair<int, int>, int> next_chunk;
        for (uint32_t cta = 0; cta < order.ctas.value(); ++cta) {
          for (uint32_t ticket = cta; order.exists(order.piece_at(ticket), tiles); ticket += order.ctas.value()) {
            const gemm::TaskPlace task = order.place_of(order.piece_at(ticket), tiles);
            ASSERT_TRUE(task.token_tile < tiles && task.row_tile < tasks_per_tile(tiling, n));
            ASSERT_FALSE(task.is_part && order.exists(order.piece_at(ticket + order.ctas.value()), tiles))
                << "a part must come last";
            int& next = next_chunk[{task.token_tile, task.row_tile}];
            ASSERT_EQ(std::exchange(next, next + task.chunks), task.first_chunk);
          }
        }
        ASSERT_EQ(next_chunk.size(), tiles * tasks_per_tile(tiling, n));
        for (const auto& [tile, chunks] : next_chunk) ASSERT_EQ(chunks, 5);
      }
    }
  }
}

// The CTAs go one after the other, so each may count only on those before it.
TEST(Sm90GemmTasks, StreamEveryChunkOnceAndHandSumsOnlyToLaterCtas) {
  for (const auto& [m, n, chunks] :
       {std::tuple{65, 64, 5}, {128, 5120, 50}, {256, 6400, 80}, {1000, 5120, 3}, {128, 16896, 1}, {4096, 9000, 7}}) {
    const Problem problem{.m = m, .n = n, .k = int64_t{chunks} * kChunkK};
    const gemm::Order order = gemm::order_of(gemm::kWidest, {128, gemm::kStreamK}, problem, nominal_device(kSm90));
    const int32_t tiles = ceil_div(m, 128);
    struct Progress {
      uint32_t first_cta;
      int next_chunk = 0;
    };
    std::map<std::pair<int, int>, Progress> tasks;
    std::set<int> loads;
    for (uint32_t cta = 0; cta < order.ctas.value(); ++cta) {
      int load = 0;
      int handed_on = 0;
      uint32_t first_helper = cta;
      for (uint32_t ticket = cta; order.exists(order.piece_at(ticket), tiles); ticket += order.ctas.value()) {
        const gemm::TaskPlace task = order.place_of(order.piece_at(ticket), tiles);
        ASSERT_TRUE(task.chunks > 0 && !task.is_part);
        ASSERT_EQ(first_helper, cta) << "a CTA must wait only in its last task";
        Progress& progress = tasks.try_emplace({task.token_tile, task.row_tile}, Progress{cta}).first->second;
        ASSERT_EQ(std::exchange(progress.next_chunk, progress.next_chunk + task.chunks), task.first_chunk);
        load += task.chunks;
        handed_on += progress.next_chunk < chunks ? 1 : 0;
        if (progress.next_chunk == chunks) first_helper = progress.first_cta;
      }
      ASSERT_EQ(handed_on, order.hands_on(cta) ? 1 : 0);
      ASSERT_EQ(first_helper, order.first_helper(cta));
      loads.insert(load);
    }
    EXPECT_LE(*loads.rbegin() - *loads.begin(), 1);
    ASSERT_EQ(tasks.size(), tiles * tasks_per_tile(gemm::kWidest, n));
    for (const auto& [tile, progress] : tasks) ASSERT_EQ(progress.next_chunk, chunks);
  }
}

// Half an SM holds only three of FP4's deep stages, or of the wide skinny tile's.
TEST(Sm90GemmMemory, HoldsARingOfFourStagesOrThreeLargeOnesAtEveryWidth) {
  for (const Tiling& tiling : {gemm::kWidest, gemm::kSquare, gemm::kSkinny, gemm::kSkinnyWide, gemm::kSkinnyPair,
                               gemm::kSkinnyTrio, gemm::kWidest.on_fp8(), gemm::kSquare.on_fp8()}) {
    for (const Format format : kWeightFormats) {
      const gemm::Memory memory{tiling, format};
      const bool large = tiling.k_ways == 1 ? is_fp4(format) : tiling.max_slots > gemm::kSkinny.max_slots;
      const int least = tiling.ctas_per_sm > 1 && large ? 3 : 4;
      for (int slots = tiling.slot_step(); slots <= tiling.max_slots && (is_fp4(format) || !tiling.fp8);
           slots += tiling.slot_step()) {
        EXPECT_GE(memory.stages_beside(memory.output_bytes(slots), memory.stage_bytes(slots)), least) << slots;
      }
    }
  }
}

TEST(Sm90CostModel, SplitsKUntilMostSmsHaveWork) {
  const auto ctas = [&](const Tiling& tiling, int64_t m, int64_t n) {
    return gemm::best_cut(tiling, gemm::Splits::kWhereFaster, {.m = m, .n = n, .k = 8192}, nominal_device(kSm90))
        .cluster_ctas;
  };
  EXPECT_GE(ctas(gemm::kSkinny, 4, 512), 6);
  EXPECT_EQ(ctas(gemm::kWidest, 128, 8192), 2);
  EXPECT_EQ(ctas(gemm::kWidest, 512, 8192), 1);
}

TEST(Sm90CostModel, StreamsLongTasksThatLeaveAThinLastWave) {
  const auto ctas = [](gemm::Splits splits, int64_t k) {
    return gemm::best_cut(gemm::kWidest, splits, {.m = 1024, .n = 5120, .k = k}, nominal_device(kSm90)).cluster_ctas;
  };
  EXPECT_EQ(ctas(gemm::Splits::kWhereFaster, 25600), gemm::kStreamK);
  EXPECT_EQ(ctas(gemm::Splits::kWhereFaster, 1024), 1);
  EXPECT_EQ(ctas(gemm::Splits::kNever, 25600), 1);
}

TEST(Sm90CostModel, CutsADenseGemmSoThatTheLastWaveIsFull) {
  // At 256 slots, 2 x 40 tasks would leave 52 SMs idle. At 176, 3 x 40 leave 12.
  const Problem problem{.m = 512, .n = 5120, .k = 5120};
  EXPECT_EQ(gemm::best_cut(gemm::kWidest, gemm::Splits::kNever, problem, nominal_device(kSm90)).tile_slots, 176);
}

}  // namespace
}  // namespace blockscale::sm90
