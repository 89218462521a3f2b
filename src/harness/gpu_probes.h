// Kernels that do one thing each, to find a GPU's ceilings. The launchers return a cudaError_t.
#pragma once

#include <cstddef>
#include <cstdint>

#include "arch/device.h"

namespace blockscale {

// `sink` is four bytes of device memory, whose use keeps the compiler from dropping the work.
int launch_read_probe(const Device& device, const std::byte* data, int64_t bytes, uint32_t* sink, void* stream);

// BF16 products of random numbers: wgmma where the GPU has it, else mma.sync.
int launch_multiply_probe(const Device& device, uint32_t* sink, void* stream);
double multiply_probe_flops(const Device& device);

}  // namespace blockscale
