// Plans, encoded by the driver and carried out by the copy engine.
#include <cuda.h>

#include <algorithm>
#include <thread>

#include "arch/buffer.h"
#include "arch/tma_copies.h"
#include "arch/tma_model.h"
#include "blockscale/tma.h"
#include "support/kernel_cases.h"

namespace blockscale::test {
namespace {

using enum tma::Type;

template <class T>
Buffer upload(const Device& device, const std::vector<T>& values) {
  Buffer buffer(device, values.size() * sizeof(T));
  copy_bytes(device, buffer.data(), values.data(), buffer.bytes());
  return buffer;
}

template <class T>
std::vector<T> download(const Device& device, const Buffer& buffer) {
  std::vector<T> values(buffer.bytes() / sizeof(T));
  copy_bytes(device, values.data(), buffer.data(), buffer.bytes());
  return values;
}

testing::AssertionResult same_bytes(const Bytes& found, const Bytes& expected) {
  const auto [ours, theirs] = std::ranges::mismatch(found, expected);
  if (ours == found.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << fmt::format("byte {} of {} is {:#x}, not {:#x}", ours - found.begin(),
                                                    found.size(), *ours, *theirs);
}

// Runs every job at once. Their stages, end to end, start as `stages`, and are returned.
Bytes run_jobs(const Device& device, const tma::Plan& plan, const Buffer& tensor, const Bytes& stages) {
  const std::vector<TmaJob> jobs = jobs_of(plan);
  std::vector<BlockOrders> orders;
  std::vector<IssuedCopy> copies;
  for (const TmaJob& job : jobs) {
    const tma::Cta& cta = plan.ctas[job.rank];
    orders.push_back({cta.multicast_mask, static_cast<uint32_t>(cta.expected_bytes)});
    for (int64_t index = 0; index < std::ssize(plan.copies); ++index) {
      const auto [offset, at] = plan.copy(job.rank, index, job.tile_row, job.tile_col, job.batch);
      copies.push_back({static_cast<int32_t>(offset), {at[0], at[1], at[2], at[3]}});
    }
  }
  const Buffer orders_there = upload(device, orders);
  const Buffer copies_there = upload(device, copies);
  const Buffer stages_there = upload(device, stages);
  const Buffer reports_there = upload(device, std::vector<BlockReport>(jobs.size()));
  const CopyLaunch launch{.orders = orders_there.as<BlockOrders>(),
                          .copies = copies_there.as<IssuedCopy>(),
                          .stages = stages_there.as<uint8_t>(),
                          .reports = reports_there.as<BlockReport>(),
                          .copies_per_block = static_cast<int>(plan.copies.size()),
                          .stage_bytes = static_cast<int>(plan.smem_bytes),
                          .smem_alignment = static_cast<int>(plan.smem_alignment),
                          .map_rank = static_cast<int>(plan.dimensions.size()),
                          .stores = is_store(plan.request.transfer),
                          .multicast = is_multicast(plan.request.transfer),
                          .cluster_m = static_cast<unsigned>(plan.request.cluster[0]),
                          .cluster_n = static_cast<unsigned>(plan.request.cluster[1]),
                          .clusters = static_cast<unsigned>(jobs.size() / plan.ctas.size())};
  cuda::check(run_copies(encode(plan, device, tensor.data()), launch), "running a plan's copies");
  const std::vector<BlockReport> reports = download<BlockReport>(device, reports_there);
  for (size_t index = 0; index < jobs.size(); ++index) {
    EXPECT_EQ(reports[index].rank, jobs[index].rank);
    EXPECT_TRUE(reports[index].completed) << "block " << index << " never received its bytes";
  }
  return download<uint8_t>(device, stages_there);
}

class TmaGpu : public testing::TestWithParam<TmaCase> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    if (std::string_view(BLOCKSCALE_TMA_TARGETS).find(cuda_device(0).arch->target) == std::string_view::npos) {
      GTEST_SKIP() << "the copying kernel is built for " << BLOCKSCALE_TMA_TARGETS;
    }
  }
};

TEST_P(TmaGpu, MovesEveryElementToItsPlace) {
  const Device& device = cuda_device(0);
  tma::Request request = GetParam().request;
  request.sm = device.arch->sm;
  const tma::Plan plan = tma::make_plan(request);
  const Bytes tensor = random_tensor(request);
  Bytes stages;
  for (const TmaJob& job : jobs_of(plan)) {
    const Bytes stage = expected_stage(plan, tensor, job);
    stages.insert(stages.end(), stage.begin(), stage.end());
  }
  if (is_store(plan.request.transfer)) {
    const Buffer stored = upload(device, Bytes(tensor.size(), kUntouched));
    run_jobs(device, plan, stored, stages);
    EXPECT_TRUE(same_bytes(download<uint8_t>(device, stored), without_gaps(request, tensor)));
  } else {
    EXPECT_TRUE(same_bytes(run_jobs(device, plan, upload(device, tensor), Bytes(stages.size(), kUntouched)), stages));
  }
}

INSTANTIATE_TEST_SUITE_P(Hopper, TmaGpu, testing::ValuesIn(hopper_cases()), testing::PrintToStringParamName());

TEST(TmaEncodingGpu, WorksThroughTheCApiOnAThreadThatNeverUsedCuda) {
  SKIP_WITHOUT_GPU();
  const Device& device = cuda_device(0);
  // A map is for the caller's own kernel, so it can be made even where ours run from PTX.
  const Arch* const chip = nearest_arch(device.arch->sm);
  if (chip == nullptr || !chip->features.contains(Feature::kBulkCopy)) GTEST_SKIP() << "this GPU has no TMA";
  const Buffer tensor(device, 128 * 128 * 2);
  const blockscale_tma_desc desc{.size = sizeof desc,
                                 .arch = device.arch->sm,
                                 .operand = BLOCKSCALE_TMA_A,
                                 .rows = 128,
                                 .cols = 128,
                                 .type = BLOCKSCALE_TMA_BF16,
                                 .tile_m = 64,
                                 .tile_n = 64,
                                 .tile_k = 64,
                                 .fill_nan = 1};
  blockscale_tma* plan = nullptr;
  ASSERT_EQ(blockscale_tma_plan(&desc, &plan), BLOCKSCALE_OK) << blockscale_last_error();
  tma::TensorMap map;
  std::thread([&] {
    EXPECT_EQ(blockscale_tma_encode(plan, BLOCKSCALE_CUDA(0), tensor.data(), &map), BLOCKSCALE_OK)
        << blockscale_last_error();
  }).join();
  blockscale_tma_destroy(plan);
  tma::Request same{.sm = desc.arch,
                    .operand = tma::Operand::kA,
                    .tensor = {kBf16, 128, 128},
                    .tile = {64, 64, 64},
                    .fill_nan = true};
  // The first half holds the fields. Nothing is promised of the rest.
  const auto fields = [](const tma::TensorMap& of) { return std::vector(of.words.begin(), of.words.begin() + 8); };
  EXPECT_EQ(fields(map), fields(encode(tma::make_plan(same), device, tensor.data())));
  same.fill_nan = false;
  EXPECT_NE(fields(map), fields(encode(tma::make_plan(same), device, tensor.data())));
}

TEST(TmaEncoding, UsesTheDriversNumbers) {
  const std::initializer_list<std::pair<tma::Type, CUtensorMapDataType>> types{
      {kU8, CU_TENSOR_MAP_DATA_TYPE_UINT8},          {kE4m3, CU_TENSOR_MAP_DATA_TYPE_UINT8},
      {kU16, CU_TENSOR_MAP_DATA_TYPE_UINT16},        {kU32, CU_TENSOR_MAP_DATA_TYPE_UINT32},
      {kU64, CU_TENSOR_MAP_DATA_TYPE_UINT64},        {kI32, CU_TENSOR_MAP_DATA_TYPE_INT32},
      {kI64, CU_TENSOR_MAP_DATA_TYPE_INT64},         {kF16, CU_TENSOR_MAP_DATA_TYPE_FLOAT16},
      {kBf16, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16},     {kF32, CU_TENSOR_MAP_DATA_TYPE_FLOAT32},
      {kF64, CU_TENSOR_MAP_DATA_TYPE_FLOAT64},       {kTf32, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32},
#if CUDA_VERSION >= 12080
      {kE2m1, CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B}, {kE2m1Padded, CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B},
#endif
  };
  for (const auto& [type, code] : types) EXPECT_EQ(driver_code(type), code) << name_of(type);
  EXPECT_EQ(driver_code(tma::Swizzle::kNone), CU_TENSOR_MAP_SWIZZLE_NONE);
  EXPECT_EQ(driver_code(tma::Swizzle::k32B), CU_TENSOR_MAP_SWIZZLE_32B);
  EXPECT_EQ(driver_code(tma::Swizzle::k64B), CU_TENSOR_MAP_SWIZZLE_64B);
  EXPECT_EQ(driver_code(tma::Swizzle::k128B), CU_TENSOR_MAP_SWIZZLE_128B);
}

}  // namespace
}  // namespace blockscale::test
