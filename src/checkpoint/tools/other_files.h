// The files of a model's folder that are not its weights or its config, and so go into a converted model unchanged.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/files/shards.h"

namespace blockscale {

struct OtherFiles {
  // Both are relative to the model's folder. A folder comes before what it holds.
  std::vector<std::filesystem::path> carried;
  std::vector<std::string> left_out;  // Other copies of the old weights, which a loader might prefer to the new ones.
};

// Hidden files, such as Git's, are in neither list. Nor are links that lead back up, or `output` if it lies inside.
OtherFiles list_other_files(const Shards& source, const std::filesystem::path& output);

// In lower case, with its dot.
std::string extension_of(const std::filesystem::path& path);
bool names_weights(const std::filesystem::path& path);

}  // namespace blockscale
