// The rates of the block-scaled mma.sync.
#pragma once

#include "kernels/kernel.h"

namespace blockscale::sm120 {

// `format` is NVFP4, MXFP4 or MXFP8 in E4M3.
const MmaProbe& scaled_probe(Format format);

}  // namespace blockscale::sm120
