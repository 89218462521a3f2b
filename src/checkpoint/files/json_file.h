#pragma once

#include <filesystem>

#include "base/json.h"

namespace blockscale {

// Fails with the cause if the file is too large, is some other kind of file, or is not valid JSON.
Json read_json_file(const std::filesystem::path& path);

}  // namespace blockscale
