// The rates of tcgen05's MMAs.
#pragma once

#include "kernels/kernel.h"

namespace blockscale::sm100 {

extern const MmaProbe kPlainProbe;
// `format` is NVFP4, MXFP4 or MXFP8 in E4M3.
const MmaProbe& scaled_probe(Format format);

}  // namespace blockscale::sm100
