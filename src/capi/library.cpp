// Questions about the library itself.
#include "arch/cuda.h"
#include "blockscale/blockscale.h"

const char* blockscale_version() { return BLOCKSCALE_VERSION; }

int32_t blockscale_cuda_device_count() { return blockscale::cuda::device_count(); }
