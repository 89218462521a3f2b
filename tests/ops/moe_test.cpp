// Every MoE kernel in the registry, forced by name, against the reference.
#include <algorithm>
#include <cmath>
#include <limits>

#include "base/limits.h"
#include "ops/moe_fixture.h"
#include "support/streams.h"

namespace blockscale::test {
namespace {

// ---- Streams and graphs. These come first, so that the capture is the layer's first launch. ----

using MoeOnStreams = Moe;

TEST_P(MoeOnStreams, IsCapturedColdAndReplayedWithOtherRoutingAndWeights) {
  for (const int64_t tokens : {3, 700}) {
    auto moe = make_exact({8, 2, 128, 64});
    if (!moe) return;
    const Buffer storage(device(), moe->plan.packed_bytes());
    moe->weights = moe->plan.pack(moe->experts, storage.data());
    MoeTrial trial(*moe, moe->batch(tokens));
    const Stream stream;
    const Graph graph(stream, [&] { trial.enqueue(stream.get()); });
    ASSERT_TRUE(is_right(*moe, moe->batch(tokens + 100)));  // A larger call between capture and replay.
    for (const int64_t only_expert : {-2, 5, -1, -2}) {
      Batch batch = moe->batch(tokens);
      if (only_expert != -2) std::ranges::fill(batch.routing.ids, only_expert);
      trial.write(batch);
      std::ranges::reverse(moe->experts);
      moe->weights = moe->plan.pack(moe->experts, storage.data());
      graph.replay(stream);
      stream.synchronize();
      ASSERT_TRUE(matches(*moe, trial.result(), moe->expected(batch)));
    }
  }
}

TEST_P(MoeOnStreams, RunsOnTwoStreamsAtOnce) {
  auto moe = make_exact({32, 4, 256, 128});
  if (!moe) return;
  const std::array batches{moe->batch(300), moe->batch(6)};
  const std::array<MoeTrial, 2> trials{{{*moe, batches[0]}, {*moe, batches[1]}}};
  const std::array<Stream, 2> streams;
  for (const Stream& stream : streams) stream.stall();
  for (int call = 0; call < 16; ++call) trials[call % 2].enqueue(streams[call % 2].get());
  for (const int i : {0, 1}) {
    streams[i].synchronize();
    EXPECT_TRUE(matches(*moe, trials[i].result(), moe->expected(batches[i])));
  }
}

TEST_P(MoeOnStreams, ReplaysTwoGraphsAtOnce) {
  auto moe = make_exact({8, 2, 128, 64});
  if (!moe) return;
  const std::array batches{moe->batch(90), moe->batch(3)};
  const std::array<MoeTrial, 2> trials{{{*moe, batches[0]}, {*moe, batches[1]}}};
  const std::array<Stream, 2> streams;
  const auto capture = [&](int i) { return Graph(streams[i], [&] { trials[i].enqueue(streams[i].get()); }); };
  const std::array graphs{capture(0), capture(1)};
  for (const Stream& stream : streams) stream.stall();
  for (int call = 0; call < 6; ++call) graphs[call % 2].replay(streams[call % 2]);
  for (const int i : {0, 1}) {
    streams[i].synchronize();
    EXPECT_TRUE(matches(*moe, trials[i].result(), moe->expected(batches[i])));
  }
}

// As a model's layers do: each call reads the last one's output and reuses its workspace, with nothing between them.
TEST_P(MoeOnStreams, WaitsForTheWorkBeforeIt) {
  auto moe = make_trained({16, 4, 256, 256});
  if (!moe) return;
  for (const int64_t tokens : {2, 90}) {
    const Batch first = moe->batch(tokens);
    const Batch second{moe->run(first), moe->batch(tokens).routing};
    const Values want = moe->run({moe->run(second), first.routing});

    const MoeTrial late(*moe, first);
    const MoeTrial trial(*moe, {Values(first.input.size()), first.routing});
    const MoeTrial other(*moe, second);
    const Stream stream;
    const MoeArgs forth = trial.args(stream.get());
    MoeArgs back = other.args(stream.get());
    back.input = forth.output;
    back.output = trial.input.data();
    back.workspace = forth.workspace;
    stream.stall();
    stream.copy(trial.input.data(), late.input.data(), tokens * 256 * dtype_bytes(dtype()));
    for (const MoeArgs& args : {forth, back, forth}) moe->plan.run(moe->weights, args);
    stream.synchronize();
    EXPECT_TRUE(same_values(trial.output.read("the output"), want, 256));
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, MoeOnStreams, testing::ValuesIn(on_gpu(forced_cases(Op::kMoe))),
                         testing::PrintToStringParamName());

// ---- Shapes ----

TEST_P(Moe, IsExactOnOneTile) {
  auto moe = make_exact({1, 1, 64, 64}, false);
  if (!moe) return;
  EXPECT_TRUE(is_right(*moe, moe->batch(8)));
}

// Expert 0 takes every token, so that its tile is as tall as the batch.
TEST_P(Moe, IsExactAtEveryBatchSize) {
  auto moe = make_exact({5, 2, 96, 32});
  if (!moe) return;
  Batch batch = moe->batch(kBatchSizes.back());
  for (size_t slot = 0; slot < batch.routing.ids.size(); slot += 2) {
    batch.routing.ids[slot] = 1 + batch.routing.ids[slot] % 4;
    batch.routing.ids[slot + 1] = 0;
  }
  const Values want = moe->expected(batch);
  for (const int64_t tokens : kBatchSizes) {
    ASSERT_TRUE(matches(*moe, moe->run(moe->resized(batch, tokens)), repeated(want, tokens * 96)));
  }
}

TEST_P(Moe, IsExactAtEveryWidth) {
  for (const auto& [hidden, width] : {std::pair{1, 1}, {3, 1}, {1, 3}, {5, 7}, {8, 4}, {17, 9}, {90, 3}, {2, 65}}) {
    auto moe = make_exact({3, 2, hidden * block(), width * block()}, hidden % 2 == 1);
    if (!moe) continue;
    ASSERT_TRUE(is_right(*moe, moe->batch(1)));
    ASSERT_TRUE(is_right(*moe, moe->batch(27)));
  }
}

// So few tasks that the kernels for a few tokens share each one among CTAs, with or without clusters.
TEST_P(Moe, IsExactOnLongNarrowExperts) {
  auto moe = make_exact({2, 2, 4160, 96, 96});
  if (!moe) return;
  for (const int64_t tokens : {1, 3}) {
    Batch batch = moe->batch(tokens);
    batch.routing.ids.back() = -1;
    ASSERT_TRUE(is_right(*moe, batch));
  }
}

// Enough slots to sort in several blocks, and enough tiles that each of a GPU's blocks takes several.
TEST_P(Moe, IsExactOnThousandsOfTokens) {
  auto moe = make_exact({300, 4, 64, 32, 32});
  if (!moe) return;
  EXPECT_TRUE(is_right_repeated(*moe, 499, GetParam().gpu ? 20011 : 1201));
}

TEST_P(Moe, IsExactOnTwoSms) {
  use_two_sms();
  auto moe = make_exact({3, 2, 288, 160});
  if (!moe) return;
  for (const int64_t tokens : {9, 170}) EXPECT_TRUE(is_right(*moe, moe->batch(tokens)));
}

TEST_P(Moe, TakesTheMostExpertsAndTheLargestTopK) {
  auto moe = make_exact({kMaxExperts, kMaxTopK, block(), block()});
  if (!moe) return;
  for (const int64_t tokens : {1, 70}) {
    Batch batch = moe->batch(tokens);
    batch.routing.ids.back() = kMaxExperts - 1;
    EXPECT_TRUE(is_right(*moe, batch));
  }
}

// ---- Routing ----

TEST_P(Moe, IgnoresIdsOutsideTheLayer) {
  using Limits32 = std::numeric_limits<int32_t>;
  using Limits64 = std::numeric_limits<int64_t>;
  auto moe = make_exact({6, 3, 64, 32});
  if (!moe) return;
  for (const DType ids_dtype : {DType::kI32, DType::kI64}) {
    std::vector<int64_t> strangers{-1, 6, 7, -2, 256, 65536 + 1, Limits32::max(), Limits32::min()};
    if (ids_dtype == DType::kI64) {
      strangers.insert(strangers.end(), {int64_t{1} << 32, (int64_t{1} << 32) + 2, -(int64_t{1} << 32) + 1,
                                         Limits64::max(), Limits64::min()});
    }
    for (const int64_t tokens : {1, 13, 900}) {
      Batch batch = moe->batch(tokens);
      size_t next = 0;
      for (size_t slot = 0; slot < batch.routing.ids.size(); ++slot) {
        if (slot != 1 && moe->random.between(0, 1) == 0) continue;
        batch.routing.ids[slot] = strangers[next++ % strangers.size()];
        batch.routing.weights[slot] = next % 2 == 1 ? std::nan("") : std::numeric_limits<double>::infinity();
      }
      ASSERT_TRUE(is_right(*moe, batch, {.ids_dtype = ids_dtype})) << name_of(ids_dtype);
    }
  }
}

TEST_P(Moe, TakesEverySlotOnOneExpertOrOnNone) {
  auto moe = make_exact({6, 3, 64, 32});
  if (!moe) return;
  for (const int64_t id : {0, 5, -1}) {
    for (const int64_t tokens : {1, 6, 200}) {
      Batch batch = moe->batch(tokens);
      std::ranges::fill(batch.routing.ids, id);
      ASSERT_TRUE(is_right(*moe, batch)) << "every id is " << id;
    }
  }
}

TEST_P(Moe, CountsRepeatedIdsAndTakesAnyWeight) {
  auto moe = make_exact({2, 5, 64, 32});  // More slots than experts.
  if (!moe) return;
  Batch batch = moe->batch(40);
  for (double& weight : batch.routing.weights) weight *= 2 * moe->random.between(-1, 1);
  EXPECT_TRUE(is_right(*moe, batch));
}

// ---- Memory ----

TEST_P(Moe, TakesStridedRows) {
  auto moe = make_exact({4, 2, 3 * block(), 32});
  if (!moe) return;
  for (const int64_t tokens : {3, 70}) {
    EXPECT_TRUE(is_right(*moe, moe->batch(tokens), {.input = {24, 8}, .output = {8, 24}}));
  }
}

TEST_P(Moe, GivesTheSameBitsWhateverMemoryHeld) {
  auto moe = make_trained({6, 3, 5 * block(), 3 * block()});
  if (!moe) return;
  for (const int64_t tokens : {4, GetParam().gpu ? 1500 : 100}) {
    Batch batch = moe->batch(tokens);
    batch.routing.ids[4] = -1;
    const Values first = moe->run(batch);
    ASSERT_TRUE(matches(*moe, first, moe->expected(batch)));
    for (const Poison poison : {Poison::kZeros, Poison::kNoise}) {
      const MoeTrial trial(*moe, batch, {.poison = poison, .input = {.gap = 8}});
      for (int call = 0; call < 2; ++call) {
        trial.enqueue();
        ASSERT_TRUE(same_values(trial.result(), first, 5 * block()));
      }
    }
  }
}

// The clamp must let a NaN through, which fminf does not.
TEST_P(Moe, ConfinesNanAndInfinityToTheirTokens) {
  const int64_t hidden = 5 * block();
  auto moe = make_trained({3, 2, hidden, 3 * block()});
  if (!moe) return;
  Batch batch = moe->batch(21);
  batch.routing.ids[2 * 17] = batch.routing.ids[2 * 17 + 1] = -1;  // Token 17 uses no expert, and stays zero.
  Values want = moe->run(batch);
  batch.input[0] = batch.input[9 * hidden + hidden - 1] = batch.input[17 * hidden] = std::nan("");
  batch.input[14 * hidden + 1] = std::numeric_limits<double>::infinity();
  const Values got = moe->run(batch);
  for (int64_t col = 0; col < hidden; ++col) {
    want[col] = want[9 * hidden + col] = std::nan("");
    want[14 * hidden + col] = got[14 * hidden + col];
  }
  EXPECT_TRUE(same_values(got, want, hidden));
}

TEST_P(Moe, ReachesRowsPastThirtyTwoBits) {
  auto moe = make_exact({3, 2, 64, 32});
  if (!moe) return;
  const Batch batch = moe->batch(FarRows::kRows);
  const auto far = FarRows::make(device(), dtype(), batch.input, 64);
  if (!far) GTEST_SKIP() << "too little memory";
  const MoeTrial trial(*moe, batch);
  MoeArgs args = trial.args();
  args.input = far->input();
  args.output = far->output();
  args.input_stride = args.output_stride = FarRows::kStride;
  moe->plan.run(moe->weights, args);
  EXPECT_TRUE(matches(*moe, far->result(), moe->expected(batch)));
}

INSTANTIATE_TEST_SUITE_P(Kernels, Moe, testing::ValuesIn(forced_cases(Op::kMoe)), testing::PrintToStringParamName());

// ---- With the choice left to the plan ----

using PlannedMoe = Moe;

TEST_P(PlannedMoe, ServesEveryBatchSizeFromOnePacking) {
  auto moe = make_exact({8, 2, 128, 64});
  for (const int64_t tokens : kBatchSizes) {
    ASSERT_TRUE(is_right(*moe, moe->batch(tokens))) << moe->plan.kernel_for(moe->weights, tokens).name;
  }
}

// Each batch starts at another token, so that positions change too.
TEST_P(PlannedMoe, GivesATokenTheSameBitsInAnyBatchOnRequest) {
  constexpr int64_t kHidden = 576;
  constexpr int64_t kTokens = 300;
  const MoeDesc desc{format(), dtype(), {3, 2, kHidden, 320}, kClamped, true, {}, true};
  SeededMoe moe(device(), desc, Numbers::kTrained);
  const Batch all = moe.batch(kTokens);
  const Values want = moe.run(all);
  for (const int64_t tokens : {1, 2, 9, 17, 40, 130}) {
    const auto last = [&](const auto& values) {
      return std::vector(values.end() - std::ssize(values) / kTokens * tokens, values.end());
    };
    ASSERT_TRUE(same_values(moe.run({last(all.input), {last(all.routing.ids), last(all.routing.weights)}}), last(want),
                            kHidden))
        << moe.plan.kernel_for(moe.weights, tokens).name << " beside "
        << moe.plan.kernel_for(moe.weights, kTokens).name;
  }
}

TEST_P(PlannedMoe, RunsInChunksWithinASmallWorkspace) {
  auto moe = make_exact({4, 2, 96, 64, 64});
  const Batch batch = moe->batch(101);
  const MoeTrial whole(*moe, batch);
  whole.enqueue();
  for (const int64_t fitting : {1, 40, 100}) {
    const MoeTrial trial(*moe, batch, {.input = {24, 8}, .output = {8, 24}, .ids_dtype = DType::kI64});
    const GuardedScratch small(device(), moe->plan.workspace_bytes(fitting));
    MoeArgs args = trial.args();
    args.workspace = {small.data(), small.bytes()};
    moe->plan.run(moe->weights, args);
    small.expect_guards_intact("the small workspace");
    EXPECT_TRUE(same_values(trial.result(), whole.result(), 96)) << fitting;
  }
}

// The few-token kernel would need 128 KiB for one token here.
TEST_P(PlannedMoe, PassesOverKernelsThatNeedMoreWorkspace) {
  if (!GetParam().gpu) GTEST_SKIP() << "a CPU's kernels all need about the same";
  auto moe = make_exact({2, 2, 1024, 1024});
  for (const int64_t tokens : {1, 5}) {
    const Batch batch = moe->batch(tokens);
    const MoeTrial trial(*moe, batch);
    const GuardedScratch small(device(), 32 << 10);
    MoeArgs args = trial.args();
    args.workspace = {small.data(), small.bytes()};
    moe->plan.run(moe->weights, args);
    small.expect_guards_intact("the small workspace");
    EXPECT_TRUE(matches(*moe, trial.result(), moe->expected(batch)));
  }
}

// One block of the very last group has a scale that no layout can fold beside the others.
TEST_P(PlannedMoe, TakesOneOutlyingScale) {
  auto moe = make_trained({3, 2, 128, 64, 128});
  const ScaledMatrix& down = moe->experts.back().down.weight;
  set_scale(down, down.rows - 1, down.blocks() - 1, format() == Format::kNvfp4 ? 0xFE : 0);
  moe->weights = moe->plan.pack(moe->experts);
  EXPECT_TRUE(is_right(*moe, moe->batch(30)));
}

TEST_P(PlannedMoe, PacksScatteredAndTiledSources) {
  for (const ScaleLayout layout : {ScaleLayout::kLinear, ScaleLayout::kTiled128x4}) {
    auto moe = make_exact({2, 2, 160, 96, 192});
    std::vector<Expert> sources;
    for (const auto& [gate, up, down] : moe->experts) {
      sources.push_back({moe->store.scattered(gate, layout), up, moe->store.scattered(down, layout)});
    }
    const GuardedScratch storage(device(), moe->plan.packed_bytes());
    moe->weights = moe->plan.pack(sources, storage.data());
    storage.expect_guards_intact("the weights' storage");
    EXPECT_TRUE(is_right(*moe, moe->batch(9)));
  }
}

TEST_P(PlannedMoe, TakesAMissingBiasAsZeros) {
  auto moe = make_exact({2, 2, 64, 32});
  moe->experts[0].up.bias.clear();
  moe->experts[1].down.bias.clear();
  moe->weights = moe->plan.pack(moe->experts);
  EXPECT_TRUE(is_right(*moe, moe->batch(9)));
}

TEST_P(PlannedMoe, SucceedsOnNoTokens) {
  const auto moe = make_exact({2, 2, 64, 32});
  EXPECT_EQ(moe->plan.workspace_bytes(0), 0);
  EXPECT_NO_THROW(moe->plan.run(moe->weights, {}));
}

INSTANTIATE_TEST_SUITE_P(Devices, PlannedMoe, testing::ValuesIn(planned_cases()), testing::PrintToStringParamName());

// ---- At the limits, with the other dimensions tiny ----

using MoeAtLimits = Moe;

TEST_P(MoeAtLimits, TakesTheLargestWidths) {
  for (const MoeShape& shape : {MoeShape{1, 1, kMaxDimension, block()}, MoeShape{1, 1, block(), kMaxDimension}}) {
    auto moe = make_exact(shape);
    EXPECT_TRUE(is_right(*moe, moe->batch(2)));
  }
}

TEST_P(MoeAtLimits, TakesTheWidestSharedExpert) {
  auto moe = make_exact({2, kMaxTopK, 64, block(), kMaxSharedExperts * block()});
  EXPECT_TRUE(is_right(*moe, moe->batch(40)));
}

TEST_P(MoeAtLimits, TakesMoreTokensThanAGridHasRows) {
  auto moe = make_exact({7, 2, block(), block()});
  EXPECT_TRUE(is_right_repeated(*moe, 1021, 300007));
}

// Past the size of the buffer through which weights reach a GPU.
TEST_P(MoeAtLimits, PacksALayerInSeveralParts) {
  auto moe = make_exact({24, 24, 1024, 1024});
  EXPECT_TRUE(is_right(*moe, moe->batch(1)));
}

INSTANTIATE_TEST_SUITE_P(Devices, MoeAtLimits, testing::Values(KernelCase{.gpu = false}, KernelCase{.gpu = true}),
                         testing::PrintToStringParamName());

using QuantizedMoeAtLimits = Moe;

TEST_P(QuantizedMoeAtLimits, RunsInChunksWithinTheWorkspaceThatItAsksFor) {
  constexpr int64_t kTokens = 8000;
  auto moe = make_exact({2, 2, 32, 4096});
  ASSERT_LT(moe->plan.chunks_within(moe->weights, kTokens, moe->plan.workspace_bytes(kTokens)).tokens, kTokens);
  EXPECT_TRUE(is_right_repeated(*moe, 101, kTokens));
}

INSTANTIATE_TEST_SUITE_P(Devices, QuantizedMoeAtLimits,
                         testing::Values(KernelCase{.gpu = true, .input_quant = InputQuant::kNvfp4}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace blockscale::test
