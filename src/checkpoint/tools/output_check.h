#pragma once

#include <filesystem>

#include "checkpoint/files/shards.h"

namespace blockscale {

// Fails if writing to `output` would replace a file of the model's folder, or mislead a loader about any folder.
void refuse_as_output(const Shards& model, const std::filesystem::path& output);

}  // namespace blockscale
