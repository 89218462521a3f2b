// A kernel that issues the copies it is told to, and shows what they did.
#pragma once

#include <cstdint>

#include "arch/tma/encode.h"

namespace blockscale::test {

struct IssuedCopy {
  int32_t smem_offset;
  int32_t coordinates[4];
};

struct BlockOrders {
  uint32_t multicast_mask;
  uint32_t expected_bytes;
};

struct BlockReport {
  uint32_t rank;
  uint32_t completed;  // 0 if the barrier had not counted its bytes in time.
};

// Arrays are in device memory, and have an entry for each block. Blocks count cluster by cluster, fastest along M.
struct CopyLaunch {
  const BlockOrders* orders;
  const IssuedCopy* copies;
  uint8_t* stages;  // Shared memory starts as this, and ends up here.
  BlockReport* reports;
  int copies_per_block;
  int stage_bytes;
  int smem_alignment;  // The stage lies at an odd multiple of it.
  int map_rank;
  bool stores;
  bool multicast;
  unsigned cluster_m;
  unsigned cluster_n;
  unsigned clusters;
};

// Waits for the kernel, and returns CUDA's code.
int run_copies(const tma::TensorMap& map, const CopyLaunch& launch);

}  // namespace blockscale::test
