// What plans move, on a software model of the copy engine.
#include <gmock/gmock.h>

#include <random>

#include "arch/tma/encode.h"
#include "arch/tma_model.h"
#include "base/error.h"

namespace blockscale::test {
namespace {

using enum tma::Operand;
using enum tma::Type;
using testing::ElementsAre;
using testing::FieldsAre;
using tma::Axis;
using tma::Transfer;

void expect_right_loads(const tma::Plan& plan, Bytes tensor) {
  const std::vector<TmaJob> jobs = jobs_of(plan);
  const size_t size = plan.ctas.size();
  for (size_t first = 0; first < jobs.size(); first += size) {
    std::vector<int64_t> signalled(size);
    for (const tma::Cta& receiver : plan.ctas) {
      Bytes stage(plan.smem_bytes, kUntouched);
      for (const tma::Cta& sender : plan.ctas) {
        if ((sender.multicast_mask >> receiver.rank & 1) == 0) continue;
        signalled[receiver.barrier_rank] += obey_copies(plan, jobs[first + sender.rank], tensor, stage);
        ASSERT_TRUE(receiver.release_mask >> sender.rank & 1);
      }
      ASSERT_TRUE(stage == expected_stage(plan, tensor, jobs[first + receiver.rank])) << first + receiver.rank;
    }
    for (const tma::Cta& cta : plan.ctas) ASSERT_EQ(signalled[cta.rank], cta.expected_bytes);
  }
}

void expect_right_stores(const tma::Plan& plan, const Bytes& tensor) {
  Bytes stored(tensor.size(), kUntouched);
  for (const TmaJob& job : jobs_of(plan)) {
    Bytes stage = expected_stage(plan, tensor, job);
    obey_copies(plan, job, stored, stage);
  }
  EXPECT_TRUE(stored == without_gaps(plan.request, tensor));
}

void expect_right_bytes(const tma::Plan& plan) {
  if (is_store(plan.request.transfer)) {
    expect_right_stores(plan, random_tensor(plan.request));
  } else {
    expect_right_loads(plan, random_tensor(plan.request));
  }
}

std::vector<TmaCase> blackwell_cases() {
  return {
      {"pair_a", {100, kA, {kE4m3, 600, 144}, {256, 128, 128}, {4, 2}, 2}},
      {"pair_b", {103, kB, {kE2m1, 300, 288}, {256, 192, 256}, {4, 2}, 2}},
      {"pair_sfa", {110, kSfa, {kUe4m3, 600, 288}, {256, 128, 256}, {4, 2}, 2}},
      {"pair_sfb", {100, kSfb, {kUe4m3, 300, 288}, {256, 256, 256}, {4, 2}, 2}},
      {"pair_alone", {100, kB, {kBf16, 100, 72}, {128, 64, 64}, {}, 2}},
      {"pair_store", {100, kC, {kBf16, 300, 72}, {256, 64, 64}, {2, 2}, 2}},
      {"sixteen_ctas", {100, kA, {kE4m3, 300, 128}, {128, 64, 128}, {4, 4}, 2}},
      {"padded_fp4", {100, kB, {kE2m1Padded, 100, 384}, {128, 64, 256}, {2, 1}}},
      {"fp4_as_itself",
       {.sm = 120, .operand = kA, .tensor = {kE2m1, 100, 288}, .tile = {64, 64, 256}, .internal_type = kE2m1}},
      {"scales_of_half_a_tile", {120, kSfb, {kUe8m0, 200, 192}, {128, 64, 64}}},
      {"gather", {120, kA, {kE2m1, 100, 544}, {64, 64, 512}, {}, 1, Transfer::kGather4}},
      {"gather_by_pairs", {100, kA, {kE4m3, 300, 144}, {256, 64, 128}, {2, 4}, 2, Transfer::kMulticastGather4}},
      {"scatter", {110, kC, {kBf16, 70, 136}, {32, 128, 64}, {}, 1, Transfer::kScatter4}},
  };
}

class TmaModel : public testing::TestWithParam<TmaCase> {};

TEST_P(TmaModel, MovesEveryElementToItsPlace) { expect_right_bytes(tma::make_plan(GetParam().request)); }

INSTANTIATE_TEST_SUITE_P(Hopper, TmaModel, testing::ValuesIn(hopper_cases()), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Blackwell, TmaModel, testing::ValuesIn(blackwell_cases()), testing::PrintToStringParamName());

TEST(TmaPlan, IsRightOrRefusedForRandomRequests) {
  std::mt19937 random(4);
  const auto any = [&]<class T>(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  };
  const auto any_enum = [&]<class Enum>(Enum last) { return Enum(random() % (static_cast<int>(last) + 1)); };
  int planned = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    tma::Request request{.sm = 100, .operand = any({kA, kB, kSfa, kSfb, kC})};
    request.tensor = {is_scale(request.operand) ? any({kUe4m3, kUe8m0}) : any({kBf16, kE4m3, kE2m1, kE2m1Padded}),
                      any({1, 32, 160}), any({32, 128, 288}), any({0, 0, 2}), any({false, false, true})};
    request.tile = {any({8, 48, 64, 128, 320}), any({16, 24, 96, 256}), any({16, 64, 96, 128, 256})};
    request.cluster = {any({1, 2, 3, 4}), any({1, 1, 2, 3})};
    request.ctas_per_mma = any({1, 1, 2});
    request.transfer = any_enum(Transfer::kScatter4);
    request.swizzle = random() % 2 == 0 ? tma::Swizzle::kWidest : any_enum(tma::Swizzle::k128B);
    request.internal_type = random() % 2 == 0 ? kUnset : any_enum(kUe8m0);
    SCOPED_TRACE(trial);
    try {
      expect_right_bytes(tma::make_plan(request));
      ++planned;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("(TMA rule: "));
    }
  }
  EXPECT_GT(planned, 300);
}

TEST(TmaPlan, GivesTheUsualPlanFromFiveFacts) {
  const tma::Plan plan = tma::make_plan({100, kA, {kE4m3, 4096, 2048}, {128, 128, 128}, {2, 4}});
  EXPECT_THAT(plan.dimensions,
              ElementsAre(FieldsAre(Axis::kCol, 2048, 0, 128, 1, 1), FieldsAre(Axis::kRow, 4096, 2048, 32, 1, 1)));
  EXPECT_EQ(plan.request.swizzle, tma::Swizzle::k128B);
  EXPECT_EQ(plan.request.transfer, Transfer::kMulticast);
  EXPECT_EQ(plan.smem_bytes, 16384);
  EXPECT_EQ(plan.smem_alignment, 1024);
  EXPECT_EQ(plan.copy_bytes, 4096);
  EXPECT_TRUE(plan.portable_cluster);
  EXPECT_EQ(plan.ctas[3].multicast_mask, 0xAA);
  EXPECT_EQ(plan.ctas[3].expected_bytes, 16384);
  EXPECT_THAT(plan.copy(3, 0, 5, 2), FieldsAre(4096, ElementsAre(256, 672, 0, 0, 0)));
}

TEST(TmaPlan, SplitsATileBetweenAPairBeforeItMulticasts) {
  const auto plan_of = [](tma::Operand operand, tma::Type type) {
    return tma::make_plan({100, operand, {type, 1024, 1024}, {256, 256, 128}, {4, 2}, 2});
  };
  const tma::Plan a = plan_of(kA, kE4m3);
  EXPECT_THAT(a.ctas[5], FieldsAre(5, 0, 1, 128, 1, 0x22, 0xF3, 4, 0, testing::_));
  EXPECT_EQ(a.ctas[4].expected_bytes, 2 * 128 * 128);
  EXPECT_EQ(a.release_count, 3);
  EXPECT_THAT(plan_of(kB, kE4m3).ctas[5], FieldsAre(5, 0, 1, 128, 0, 0xA0, 0xF3, 4, 0, testing::_));
  EXPECT_THAT(plan_of(kSfb, kUe8m0).ctas[5], FieldsAre(5, 0, 1, 0, 1, 0xF0, 0xF3, 4, 0, testing::_));
}

TEST(TmaPlan, CountsOnlyThePackedBytesOfPaddedFp4) {
  const tma::Plan plan = tma::make_plan({120, kA, {kE2m1Padded, 256, 256}, {128, 128, 128}});
  EXPECT_EQ(plan.smem_bytes, 16384);
  EXPECT_EQ(plan.ctas[0].expected_bytes, 8192);
  EXPECT_EQ(plan.address_alignment, 32);
}

TEST(TmaPlan, SaysWhenAClusterIsNotPortable) {
  EXPECT_FALSE(tma::make_plan({90, kA, {kBf16, 256, 256}, {64, 64, 64}, {4, 4}}).portable_cluster);
}

TEST(TmaPlan, ClearsOneBitOfASmallTensorsMapOnBlackwellAlone) {
  const auto second_word = [](int sm, int64_t rows) {
    tma::TensorMap map;
    map.words.fill(UINT64_MAX);
    clear_small_tensor_bit(tma::make_plan({sm, kA, {kU8, rows, 128}, {64, 64, 128}}), map);
    return map.words[1];
  };
  for (const int sm : {100, 110, 121}) {
    EXPECT_EQ(second_word(sm, 1023), 0xFFFFFFFFFFDFFFFF);
    EXPECT_EQ(second_word(sm, 1024), UINT64_MAX);
  }
  EXPECT_EQ(second_word(90, 1023), UINT64_MAX);
}

}  // namespace
}  // namespace blockscale::test
