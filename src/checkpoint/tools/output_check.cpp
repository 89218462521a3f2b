#include "checkpoint/tools/output_check.h"

#include <algorithm>
#include <array>

#include "checkpoint/model/dialects.h"

namespace blockscale {
namespace {

namespace fs = std::filesystem;

// Loaders look for these by name.
constexpr std::array kReservedNames{kConfigName, kModelOptConfigName, kIndexName, kSingleShardName};

[[noreturn]] void refuse(const fs::path& output, std::string_view harm, const fs::path& folder) {
  fail(Status::kInvalidArgument, "the output {} would {} the input's folder {}; choose another name", output.string(),
       harm, folder.string());
}

// The comparison is by identity, since the files of the Hugging Face cache are links that lead out of the folder.
template <class Iterator>
bool holds(const Iterator& entries, const fs::path& file) {
  return std::any_of(begin(entries), end(entries), [&](const fs::directory_entry& entry) {
    std::error_code absent;
    return fs::equivalent(entry, file, absent);
  });
}

}  // namespace

void refuse_as_output(const Shards& model, const fs::path& output) {
  const fs::path folder = model.folder().empty() ? "." : model.folder();
  refuse_same_file(model.path(), output);
  for (const TensorFile& file : model.files()) refuse_same_file(file.path(), output);
  for (const std::string_view name : {kConfigName, kModelOptConfigName, kIndexName}) {
    refuse_same_file(folder / name, output);
  }
  // A single file may lie among any others, and then its folder is no model.
  const bool has_index = is_listed(folder / kIndexName);
  if (!model.is_folder() && !has_index && !is_listed(folder / kConfigName)) return;

  const fs::path target = destination_of(output);
  const std::string name = target.filename().string();
  const bool is_tensors = name.ends_with(".safetensors");
  std::error_code absent;
  if (fs::is_regular_file(target, absent)) {
    constexpr auto kOptions = fs::directory_options::skip_permission_denied;
    // Beside a single file, an earlier output is no part of the model.
    const bool is_held = model.is_folder() ? holds(fs::recursive_directory_iterator(folder, kOptions), target)
                                           : (!is_tensors || name.find("-of-") != std::string::npos) &&
                                                 holds(fs::directory_iterator(folder, kOptions), target);
    if (is_held) refuse(output, "replace a file of", folder);
  }
  if (!fs::equivalent(target.parent_path(), folder, absent)) return;
  const bool reads_every_file = model.is_folder() && !has_index && !is_listed(folder / kSingleShardName);
  if (std::ranges::count(kReservedNames, name) > 0 || (is_tensors && reads_every_file)) {
    refuse(output, "be read as part of the model in", folder);
  }
}

}  // namespace blockscale
