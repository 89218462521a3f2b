// Which launches may start before the kernel before them ends. A captured graph tells, by the type of its edges.
#if BLOCKSCALE_HAS_CUDA

#include <cuda_runtime_api.h>

#include "arch/buffer.h"
#include "arch/targets.h"
#include "harness/gpu_probes.h"
#include "support/kernel_cases.h"
#include "support/streams.h"

#if CUDART_VERSION >= 13000

namespace blockscale::test {
namespace {

bool second_launch_starts_early(const Device& device) {
  const Buffer buffer(device, 256);
  const Stream stream;
  auto* const native = static_cast<cudaStream_t>(stream.get());
  cuda::check(cudaStreamBeginCapture(native, cudaStreamCaptureModeGlobal), "starting a capture");
  for (int launch = 0; launch < 2; ++launch)
    EXPECT_EQ(launch_read_probe(device, buffer.data(), 0, reinterpret_cast<uint32_t*>(buffer.data()), native), 0);
  cudaGraph_t graph = nullptr;
  cuda::check(cudaStreamEndCapture(native, &graph), "capturing a graph");
  const std::shared_ptr<void> owner(graph, cudaGraphDestroy);
  cudaGraphNode_t from = nullptr;
  cudaGraphNode_t to = nullptr;
  cudaGraphEdgeData edge{};
  size_t edges = 1;
  cuda::check(cudaGraphGetEdges(graph, &from, &to, &edge, &edges), "reading a graph's edges");
  EXPECT_EQ(edges, 1);
  return edge.type == cudaGraphDependencyTypeProgrammatic;
}

TEST(GpuLaunch, StartsEarlyOnlyCodeThatWaits) {
  SKIP_WITHOUT_GPU();
  Device device = cuda_device(0);
  const bool waits = device.arch->sm >= kSm90.sm && !runs_ptx(*device.arch);
  EXPECT_EQ(device.features.contains(Feature::kDependentLaunch), waits);
  EXPECT_EQ(second_launch_starts_early(device), waits);
  // As if the driver had taken the PTX where the table expects machine code.
  device.features.insert(Feature::kDependentLaunch);
  EXPECT_EQ(second_launch_starts_early(device), waits);
}

}  // namespace
}  // namespace blockscale::test

#endif
#endif
