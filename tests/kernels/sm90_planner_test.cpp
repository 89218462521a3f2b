// The Hopper back end's index arithmetic and its choices. Nothing here needs a GPU.
#include <gtest/gtest.h>

#include <set>
#include <tuple>

#include "kernels/sm90/planner.h"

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
  EXPECT_LT(few_tokens_estimate_us(layer(1), device), estimate_us(kMiddle, layer(1), device));
  EXPECT_LT(estimate_us(kMiddle, layer(512), device), estimate_us(kNarrow, layer(512), device));
  EXPECT_LT(estimate_us(kWide, layer(8192), device), estimate_us(kMiddle, layer(8192), device));
}

TEST(Sm90CostModel, SplitsTheKOfAFewRowsUntilMostSmsHaveWork) {
  const Device device = nominal_device(kSm90);
  const auto split = [&](int64_t n) { return skinny_split({.m = 4, .n = n, .k = 8192}, device); };
  EXPECT_EQ(split(512).ctas, 8);
  EXPECT_EQ(split(4096).ctas, 2);
  EXPECT_EQ(split(8192).ctas, 1);
  const Problem many_rows{.m = 512, .n = 4096, .k = 4096};
  EXPECT_GT(skinny_split(many_rows, device).us, estimate_us(kWidest, many_rows, device));
}

TEST(Sm90CostModel, CutsADenseGemmSoThatTheLastWaveIsFull) {
  const Problem problem{.m = 4096, .n = 4096, .k = 4096};
  cuda::GemmChain work{.schedule = {.dense_slots = 4096}};
  work.products[0] = {.rows = 4096, .k = 4096};
  // 16 x 32 tasks are just under four waves of 132; at 160 slots, 16 x 26 would be just over three.
  EXPECT_EQ(plan_launch(kWide, work, problem, nominal_device(kSm90)).schedule.dense_tile_slots, 128);
}

}  // namespace
}  // namespace blockscale::sm90
