#pragma once

#include "checkpoint/model/config.h"

namespace blockscale {

// A GGUF file's metadata under the keys of a config.json, with what its architecture leaves unsaid.
Config gguf_config(const TensorFile& first_part);

}  // namespace blockscale
