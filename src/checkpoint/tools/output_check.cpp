#include "checkpoint/tools/output_check.h"

#include <algorithm>
#include <array>

#include "checkpoint/model/dialects.h"
#include "checkpoint/tools/other_files.h"

namespace blockscale {
namespace {

namespace fs = std::filesystem;

// Loaders look for these by name.
constexpr std::array kDescriptions{kConfigName, kModelOptConfigName, kIndexName};

[[noreturn]] void refuse(const fs::path& output, std::string_view harm, const fs::path& folder) {
  fail(Status::kInvalidArgument, "the output {} would {} the input's folder {}; choose another name", output.string(),
       harm, folder.string());
}

// The comparison is by identity, since the files of the Hugging Face cache are links that lead out of the folder.
bool holds(const Shards& model, const fs::path& folder, const fs::path& file) {
  const auto is_file = [&](const fs::path& path) {
    std::error_code absent;
    return fs::equivalent(path, file, absent);
  };
  constexpr auto kOptions = fs::directory_options::skip_permission_denied;
  if (!model.is_folder()) return std::ranges::any_of(fs::directory_iterator(folder, kOptions), is_file);
  // The second walk follows links to folders, and the first finds hidden files.
  return std::ranges::any_of(fs::recursive_directory_iterator(folder, kOptions), is_file) ||
         std::ranges::any_of(list_other_files(model, {}).carried,
                             [&](const fs::path& name) { return is_file(folder / name); });
}

void refuse_in_own_folder(const Shards& model, const fs::path& output) {
  const fs::path folder = model.folder().empty() ? "." : model.folder();
  refuse_same_file(model.path(), output);
  for (const TensorFile& file : model.files()) refuse_same_file(file.path(), output);
  for (const std::string_view name : kDescriptions) refuse_same_file(folder / name, output);
  // A single file may lie among any others, and then its folder is no model.
  const bool has_index = is_listed(folder / kIndexName);
  if (!model.is_folder() && !has_index && !is_listed(folder / kConfigName)) return;

  const fs::path target = destination_of(output);
  std::error_code absent;
  if (fs::is_regular_file(target, absent) && holds(model, folder, target)) refuse(output, "replace a file of", folder);
  if (!fs::equivalent(target.parent_path(), folder, absent)) return;
  const std::string name = target.filename().string();
  const bool reads_every_file = model.is_folder() && !has_index && !is_listed(folder / kSingleShardName);
  if (name == kSingleShardName || std::ranges::count(kDescriptions, name) > 0 ||
      (name.ends_with(".safetensors") && reads_every_file)) {
    refuse(output, "be read as part of the model in", folder);
  }
}

// Loaders would pair the new weights with the old description.
void refuse_in_other_model(const fs::path& output) {
  if (output.filename() != kSingleShardName) return;
  for (const std::string_view name : kDescriptions) {
    const fs::path stale = output.parent_path() / name;
    if (!is_listed(stale)) continue;
    fail(Status::kInvalidArgument,
         "the output {} would be read with {}, which describes another model; name a new folder", output.string(),
         stale.string());
  }
}

}  // namespace

void refuse_as_output(const Shards& model, const fs::path& output) {
  refuse_in_own_folder(model, output);
  refuse_in_other_model(output);
  refuse_in_other_model(destination_of(output));
}

}  // namespace blockscale
