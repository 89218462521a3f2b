#include "arch/device.h"

#include <numeric>

#include "arch/buffer.h"
#include "support/kernel_cases.h"

namespace blockscale::test {
namespace {

TEST(ArchTable, GivesAChipTheNearestLowerRowOfItsMajor) {
  EXPECT_EQ(nearest_arch(90)->sm, 90);
  EXPECT_EQ(nearest_arch(87)->sm, 86);
  EXPECT_EQ(nearest_arch(129)->sm, 121);
  EXPECT_EQ(nearest_arch(75), nullptr);
  EXPECT_EQ(nearest_arch(130), nullptr);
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

}  // namespace
}  // namespace blockscale::test
