// The TMA planner as a user sees it.
#include "blockscale/tma.hpp"

#include <gmock/gmock.h>

#include <cstddef>

namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

blockscale_tma_desc weights_of_a_pair() {
  return {.size = sizeof(blockscale_tma_desc),
          .arch = 100,
          .operand = BLOCKSCALE_TMA_B,
          .rows = 768,
          .cols = 5120,
          .type = BLOCKSCALE_TMA_E2M1,
          .tile_m = 256,
          .tile_n = 128,
          .tile_k = 512,
          .cluster_m = 4,
          .cluster_n = 2,
          .ctas_per_mma = 2,
          .batches = 8};
}

TEST(TmaApi, GivesTheMapTheCtasAndTheCopies) {
  const blockscale::TmaPlan plan(weights_of_a_pair());
  const blockscale_tma_info info = plan.info();
  EXPECT_EQ(info.rank, 3);
  EXPECT_EQ(info.data_type, 0);
  EXPECT_THAT(info.extents, ElementsAre(2560, 768, 8, 0, 0));
  EXPECT_THAT(info.strides_bytes, ElementsAre(0, 2560, 768 * 2560, 0, 0));
  EXPECT_THAT(info.box, ElementsAre(128, 32, 1, 0, 0));
  EXPECT_THAT(info.axes, ElementsAre(BLOCKSCALE_TMA_COL, BLOCKSCALE_TMA_ROW, BLOCKSCALE_TMA_BATCH, 0, 0));
  EXPECT_THAT(info.multipliers, ElementsAre(1, 1, 1, 0, 0));
  EXPECT_THAT(info.divisors, ElementsAre(2, 1, 1, 0, 0));
  EXPECT_EQ(info.transfer, BLOCKSCALE_TMA_MULTICAST);
  EXPECT_THAT(
      (std::array{info.swizzle_bytes, info.address_alignment, info.smem_alignment, info.smem_bytes, info.copy_bytes}),
      ElementsAre(128, 16, 1024, 16384, 4096));
  EXPECT_THAT((std::array{info.copies, info.ctas, info.slices, info.release_count, info.portable_cluster}),
              ElementsAre(2, 8, 2, 3, 1));
  EXPECT_THAT(plan.cta(7), FieldsAre(sizeof(blockscale_tma_cta), 1, 1, 64, 1, 6, 0, 0xA0, 0xFC));
  EXPECT_EQ(plan.cta(6).expected_bytes, 32768);
  const blockscale_tma_copy copy = plan.copies(7, 3, 2, 5).at(1);
  EXPECT_EQ(copy.smem_offset, 8192 + 4096);
  EXPECT_THAT(copy.coordinates, ElementsAre(2 * 256 + 128, 3 * 128 + 64 + 32, 5, 0, 0));
}

TEST(TmaApi, TakesALayoutStridesAndAnInternalType) {
  const blockscale::TmaPlan plan({.arch = 90,
                                  .operand = BLOCKSCALE_TMA_C,
                                  .rows = 100,
                                  .cols = 50,
                                  .type = BLOCKSCALE_TMA_F16,
                                  .tile_m = 64,
                                  .tile_n = 16,
                                  .tile_k = 64,
                                  .transfer = BLOCKSCALE_TMA_LOAD,
                                  .batches = 2,
                                  .stride_bytes = 256,
                                  .batch_stride_bytes = 16384,
                                  .column_major = 1,
                                  .internal_type = BLOCKSCALE_TMA_U32,
                                  .row_modes = {{32, 1}, {2, 256}},
                                  .col_modes = {{8, 32}, {2, 512}},
                                  .swizzle = BLOCKSCALE_TMA_SWIZZLE_64B});
  const blockscale_tma_info info = plan.info();
  EXPECT_THAT(info.extents, ElementsAre(50, 50, 2, 0, 0));
  EXPECT_THAT(info.strides_bytes, ElementsAre(0, 256, 16384, 0, 0));
  EXPECT_THAT(info.box, ElementsAre(16, 8, 1, 0, 0));
  EXPECT_EQ(info.transfer, BLOCKSCALE_TMA_LOAD);
  EXPECT_THAT(plan.copies(0).at(3).coordinates, ElementsAre(16, 8, 0, 0, 0));
}

TEST(TmaApi, NamesTheBrokenRule) {
  blockscale_tma_desc desc = weights_of_a_pair();
  desc.arch = 120;
  blockscale_tma* plan = nullptr;
  EXPECT_EQ(blockscale_tma_plan(&desc, &plan), BLOCKSCALE_UNSUPPORTED);
  EXPECT_THAT(blockscale_last_error(), HasSubstr("no multicast"));
  desc = weights_of_a_pair();
  desc.stride_bytes = 2568;
  EXPECT_THAT([&] { blockscale::TmaPlan{desc}; },
              ThrowsMessage<blockscale::Error>(HasSubstr("(TMA rule: stride alignment)")));
}

TEST(TmaApi, RefusesBadArguments) {
  blockscale_tma_desc desc = weights_of_a_pair();
  const blockscale::TmaPlan plan(desc);
  blockscale_tma* made = nullptr;
  blockscale_tma_info info{};
  blockscale_tma_cta cta{.size = sizeof cta};
  alignas(16) std::array<char, BLOCKSCALE_TMA_MAP_BYTES> map{};
  const auto refusal = [](blockscale_status status) {
    return status == BLOCKSCALE_INVALID_ARGUMENT ? blockscale_last_error() : "";
  };
  EXPECT_THAT(refusal(blockscale_tma_plan(nullptr, &made)), HasSubstr("desc is null"));
  EXPECT_THAT(refusal(blockscale_tma_plan(&desc, nullptr)), HasSubstr("plan is null"));
  EXPECT_THAT(refusal(blockscale_tma_get_cta(nullptr, 0, &cta)), HasSubstr("plan is null"));
  EXPECT_THAT(refusal(blockscale_tma_get_cta(plan.get(), 8, &cta)), HasSubstr("rank is 8"));
  EXPECT_THAT(refusal(blockscale_tma_get_info(plan.get(), &info)), HasSubstr("info.size is 0"));
  EXPECT_THAT(refusal(blockscale_tma_get_copy(plan.get(), 0, 0, 0, 0, 0, nullptr)), HasSubstr("copy is null"));
  EXPECT_THAT(refusal(blockscale_tma_encode(plan.get(), BLOCKSCALE_CPU, map.data(), nullptr)),
              HasSubstr("map is null"));
  EXPECT_THAT(refusal(blockscale_tma_encode(plan.get(), BLOCKSCALE_CPU, map.data(), map.data())),
              HasSubstr("is for sm_100"));
  desc.reserved = 1;
  EXPECT_THAT(refusal(blockscale_tma_plan(&desc, &made)), HasSubstr("reserved"));
  blockscale_tma_destroy(nullptr);
}

TEST(TmaApi, FillsStructsOfOlderAndNewerHeaders) {
  const blockscale::TmaPlan plan(weights_of_a_pair());
  blockscale_tma_cta older{.size = offsetof(blockscale_tma_cta, first_row), .first_row = -1};
  ASSERT_EQ(blockscale_tma_get_cta(plan.get(), 7, &older), BLOCKSCALE_OK);
  EXPECT_EQ(older.n, 1);
  EXPECT_EQ(older.first_row, -1);
  struct {
    blockscale_tma_cta known;
    int64_t later;
  } newer{{.size = sizeof newer}, -1};
  ASSERT_EQ(blockscale_tma_get_cta(plan.get(), 7, &newer.known), BLOCKSCALE_OK);
  EXPECT_EQ(newer.known.release_mask, 0xFC);
  EXPECT_EQ(newer.later, 0);
}

}  // namespace
