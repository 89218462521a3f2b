#include <cuda_runtime.h>

#include "harness/gpu_probes.h"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/probe_bits.cuh"

namespace blockscale {
namespace {

using cuda::random_pair;

constexpr int kThreads = 256;
constexpr int kLoadsPerThread = 8;
constexpr uint32_t kUnlikelyBits = 0x9E3779B9;

constexpr int kCtasPerSm = 2;
constexpr int kRounds = 512;
constexpr int kSteps = 4;   // Of 16 along K in a round, each with its own operands.
constexpr int kCols = 128;  // A warp multiplies 16 rows by this many columns.
constexpr int kSums = kCols / 2;

struct ReadParams {
  const uint4* data;
  int64_t count;
  uint32_t* sink;
};

// Chained as the real kernels are, so that the floor holds no gap between launches that they avoid.
__global__ void __launch_bounds__(kThreads, 4) read_probe(const ReadParams params) {
  const auto [data, count, sink] = params;
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  const int64_t first = int64_t{blockIdx.x} * kThreads * kLoadsPerThread + threadIdx.x;
  uint4 loaded[kLoadsPerThread];
#pragma unroll
  for (int i = 0; i < kLoadsPerThread; ++i) {
    loaded[i] = first + i * kThreads < count ? __ldcs(data + first + i * kThreads) : uint4{};
  }
  uint32_t sum = 0;
#pragma unroll
  for (const uint4& words : loaded) sum ^= words.x ^ words.y ^ words.z ^ words.w;
  if (sum == kUnlikelyBits) *sink = sum;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define BLOCKSCALE_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define BLOCKSCALE_SUMS_16(i) \
  BLOCKSCALE_SUMS_4(i), BLOCKSCALE_SUMS_4(i + 4), BLOCKSCALE_SUMS_4(i + 8), BLOCKSCALE_SUMS_4(i + 12)
#define BLOCKSCALE_SUMS BLOCKSCALE_SUMS_16(0), BLOCKSCALE_SUMS_16(16), BLOCKSCALE_SUMS_16(32), BLOCKSCALE_SUMS_16(48)

__device__ __forceinline__ void multiply(float (&sums)[kSums], const uint32_t (&a)[kSteps][4]) {
  constexpr int kRowBytes = kSteps * 32;
  constexpr int kWords = kCols * kRowBytes / 4;
  __shared__ __align__(1024) uint32_t b[kWords];
  for (int i = threadIdx.x; i < kWords; i += kThreads) b[i] = random_pair(~i);
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();

  // The 128-byte swizzle, and the bytes from one group of eight rows to the next.
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{8 * kRowBytes / 16} << 32;
  const uint64_t descriptor = kLayout | (__cvta_generic_to_shared(b) & 0x3FFFF) / 16;
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
    asm volatile("wgmma.fence.sync.aligned;" : BLOCKSCALE_SUMS::"memory");
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      asm volatile(
          "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
          "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,"
          "%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,"
          "%56,%57,%58,%59,%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, 1, 1, 1, 0;"
          : BLOCKSCALE_SUMS
          : "r"(a[step][0]), "r"(a[step][1]), "r"(a[step][2]), "r"(a[step][3]), "l"(descriptor + 2 * step));
    }
    // The SM's three other warpgroups keep the tensor cores busy during the wait.
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 0;" : BLOCKSCALE_SUMS::"memory");
  }
}

#else

__device__ __forceinline__ void multiply(float (&sums)[kSums], const uint32_t (&a)[kSteps][4]) {
  uint32_t b[kSums / 2];
#pragma unroll
  for (int i = 0; i < kSums / 2; ++i) b[i] = random_pair(~(threadIdx.x * kSums + i));
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
#pragma unroll
    for (const auto& words : a) {
#pragma unroll
      for (int i = 0; i < kSums; i += 4) {
        asm volatile(
            "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
            "{%0,%1,%2,%3};"
            : "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
            : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(b[i / 2]), "r"(b[i / 2 + 1]));
      }
    }
  }
}

#endif

__global__ void __launch_bounds__(kThreads, kCtasPerSm) multiply_probe(uint32_t* sink) {
  uint32_t a[kSteps][4];
#pragma unroll
  for (int i = 0; i < kSteps * 4; ++i) {
    a[i / 4][i % 4] = random_pair(threadIdx.x * kSteps * 4 + i);
    asm volatile("" : "+r"(a[i / 4][i % 4]));  // Computed here, and not among the multiplications.
  }
  float sums[kSums] = {};
  multiply(sums, a);
  uint32_t bits = 0;
#pragma unroll
  for (const float sum : sums) bits ^= __float_as_uint(sum);
  if (bits == kUnlikelyBits) *sink = bits;
}

}  // namespace

int launch_read_probe(const Device& device, const std::byte* data, int64_t bytes, uint32_t* sink, void* stream) {
  const ReadParams params{reinterpret_cast<const uint4*>(data), bytes / int64_t{sizeof(uint4)}, sink};
  return cuda::launch_chained(read_probe, {params.count / (kThreads * kLoadsPerThread) + 1, kThreads}, device, stream,
                              params);
}

int launch_multiply_probe(const Device& device, uint32_t* sink, void* stream) {
  const cudaLaunchConfig_t config{.gridDim = dim3(device.cores * kCtasPerSm),
                                  .blockDim = dim3(kThreads),
                                  .stream = static_cast<cudaStream_t>(stream)};
  return cudaLaunchKernelEx(&config, multiply_probe, sink);
}

double multiply_probe_flops(const Device& device) {
  constexpr double kWarpFlops = 2.0 * 16 * kCols * 16 * kSteps * kRounds;
  return kWarpFlops * (kThreads / 32.0) * kCtasPerSm * device.cores;
}

}  // namespace blockscale
