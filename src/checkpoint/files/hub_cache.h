// Models in the Hugging Face cache, by their names on the Hub. Nothing is ever downloaded.
#pragma once

#include <filesystem>

namespace blockscale {

// A path that exists is itself. Otherwise "owner/model" or "owner/model@revision" is that snapshot's folder.
std::filesystem::path path_or_cached_model(const std::filesystem::path& path);

}  // namespace blockscale
