#pragma once

#include "arch/table.h"

namespace blockscale::cuda {

// Kernels that need Feature::kClusters count on this many CTAs in a cluster, and those that multicast on a pair.
inline constexpr int kPortableClusterCtas = 8;

// Asks a GPU that has clusters for the most CTAs in one, when each fills an SM. A cluster must fit one group of SMs, so
// a small chip or a MIG slice can allow fewer than the portable size. Asking makes a context on that GPU.
int most_cluster_ctas(int ordinal, const Arch& arch);

}  // namespace blockscale::cuda
