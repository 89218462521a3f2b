#include "arch/device.h"

#include <cstdlib>
#include <numeric>

#include "arch/buffer.h"
#include "arch/cluster_limit.h"
#include "arch/targets.h"
#include "support/kernel_cases.h"
#include "support/streams.h"

namespace blockscale::test {
namespace {

TEST(ArchTable, GivesAChipTheNearestLowerRowOfItsMajor) {
  EXPECT_EQ(nearest_arch(90)->sm, 90);
  EXPECT_EQ(nearest_arch(87)->sm, 86);
  EXPECT_EQ(nearest_arch(129)->sm, 121);
  EXPECT_EQ(nearest_arch(75), nullptr);
  EXPECT_EQ(nearest_arch(130), nullptr);
}

class ServingArch : public testing::Test {
 protected:
  void SetUp() override {
    if (std::getenv("CUDA_FORCE_PTX_JIT") != nullptr) GTEST_SKIP() << "the driver is told to take only PTX";
  }
};

TEST_F(ServingArch, IsTheChipsOwnRowIfTheBuildHasItsTarget) {
  EXPECT_EQ(serving_arch(90, "90a ptx"), find_arch(90));
  EXPECT_EQ(serving_arch(107, "100f ptx"), find_arch(103));
  EXPECT_EQ(serving_arch(120, "90a"), find_arch(120));  // So that a refusal asks for 120f.
  EXPECT_EQ(why_ptx(kSm90), "");
}

TEST_F(ServingArch, HasOnlyWhatThePtxUsesIfTheBuildLacksTheTarget) {
  for (const Arch& own : kArchs) {
    const Arch& arch = *serving_arch(own.sm, "ptx");
    EXPECT_EQ(std::tie(arch.sm, arch.target, arch.smem_per_block), std::tie(own.sm, kPtxTarget, own.smem_per_block));
    EXPECT_TRUE(arch.features.contains(Feature::kMmaSync) && arch_features::kAmpere.contains_all(arch.features));
    EXPECT_NE(arch.evidence, Evidence::kRunAsShadowBuild);
    EXPECT_FALSE(nominal_device(arch).rates.fitted);
    EXPECT_TRUE(why_ptx(arch).ends_with(fmt::format("-DBLOCKSCALE_TARGETS={}", own.target))) << why_ptx(arch);
  }
}

TEST_F(ServingArch, IsPtxForAChipThatLoadsNoTargetsCode) {
  for (const int sm : {87, 101, 130, 145}) {
    const Arch& arch = *serving_arch(sm, "80 90a 100f 110f 120f");
    EXPECT_EQ(std::tie(arch.sm, arch.target), std::tie(sm, kPtxTarget));
    EXPECT_EQ(why_ptx(arch), fmt::format("blockscale has no target for sm_{}", sm));
  }
  // Thor reports no bandwidth, and must not be given a B200's.
  EXPECT_EQ(nominal_device(*serving_arch(101)).dram_bytes_per_us, nominal_device(*find_arch(110)).dram_bytes_per_us);
  EXPECT_EQ(serving_arch(75, "ptx"), nullptr);
}

TEST(Device, NamesAMissingOrdinal) { EXPECT_REFUSED(cuda_device(cuda::device_count()), "there is no GPU"); }

TEST(Device, CannotAllocateOnANominalOne) { EXPECT_THROW(Buffer(nominal_device(kSm90), 1), Error); }

void expect_round_trip(const Device& device) {
  std::vector<int> sent(1000);
  std::iota(sent.begin(), sent.end(), 0);
  std::vector<int> received(1000);
  const Buffer buffer(device, 4000);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.data()) % kBufferAlignment, 0);
  copy_bytes(device, buffer.data(), sent.data(), 4000);
  copy_bytes(device, received.data(), buffer.data(), 4000);
  EXPECT_EQ(received, sent);
}

TEST(Buffer, SaysWhenTheHostHasTooLittleMemory) {
  EXPECT_REFUSED(Buffer(cpu_device(), int64_t{1} << 60), "1152921504606846976 bytes");
  expect_round_trip(cpu_device());
}

TEST(GpuDevice, HasItsOwnNumbers) {
  SKIP_WITHOUT_GPU();
  const Device& device = cuda_device(0);
  EXPECT_FALSE(device.is_cpu());
  EXPECT_GT(device.cores, 0);
  EXPECT_GT(device.l2_bytes, 0);
  EXPECT_TRUE(device.clock_mhz > 300 && device.clock_mhz < 5000) << device.clock_mhz;
  EXPECT_TRUE(device.dram_bytes_per_us > 2e4 && device.dram_bytes_per_us < 3e7) << device.dram_bytes_per_us;
  expect_round_trip(device);
}

// A plan may be made while a stream is being captured.
TEST(GpuDevice, TellsItsLargestClusterEvenDuringACapture) {
  SKIP_WITHOUT_GPU();
  const Device& device = cuda_device(0);
  if (!device.arch->features.contains(Feature::kClusters)) GTEST_SKIP() << "this GPU's code uses no clusters";
  int ctas = 0;
  const Graph graph(Stream(), [&] { ctas = cuda::most_cluster_ctas(device.ordinal, *device.arch); });
  EXPECT_TRUE(ctas >= 1 && ctas <= 32) << ctas;
  EXPECT_EQ(device.features.contains(Feature::kClusters), ctas >= cuda::kPortableClusterCtas) << ctas;
}

}  // namespace
}  // namespace blockscale::test
