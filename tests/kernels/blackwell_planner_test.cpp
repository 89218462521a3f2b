#include <gtest/gtest.h>

#include "kernels/blackwell/planner.h"

namespace blockscale::test {
namespace {

TEST(BlackwellPlanner, SizesABandByL2) {
  const Device spark = nominal_device(*find_arch(121));
  const Device b200 = nominal_device(*find_arch(100));
  constexpr int64_t kTaskBytes = int64_t{128} * 16384;  // A task's rows of MXFP8, at a long K.
  EXPECT_EQ(blackwell::raster_height(kTaskBytes, 16, spark), 4);
  EXPECT_EQ(blackwell::raster_height(kTaskBytes, 16, b200), 16);
  EXPECT_EQ(blackwell::raster_height(spark.l2_bytes, 16, spark), 1);
}

}  // namespace
}  // namespace blockscale::test
