#include "checkpoint/files/hub_cache.h"

#include <algorithm>
#include <fstream>
#include <string>

#include "base/environment.h"
#include "base/error.h"
#include "checkpoint/files/shards.h"

namespace blockscale {
namespace {

namespace fs = std::filesystem;

// The variables are huggingface_hub's, in its order.
fs::path cache_folder() {
  for (const auto& [variable, below] : {std::pair{"HF_HUB_CACHE", ""},
                                        {"HUGGINGFACE_HUB_CACHE", ""},
                                        {"HF_HOME", "hub"},
                                        {"XDG_CACHE_HOME", "huggingface/hub"}}) {
    if (const std::string_view folder = setting(variable); !folder.empty()) return fs::path(folder) / below;
  }
  return fs::path(setting("HOME")) / ".cache/huggingface/hub";
}

}  // namespace

fs::path path_or_cached_model(const fs::path& path) {
  const std::string text = path.string();
  const size_t at = std::min(text.find('@'), text.size());
  const fs::path name(text.substr(0, at));
  const bool is_file = name.extension() == ".safetensors" || name.extension() == ".gguf";
  if (is_listed(path) || is_file || std::ranges::count(name.string(), '/') != 1 || text[0] == '/' || text[0] == '.' ||
      !name.has_filename()) {
    return path;
  }
  const fs::path model =
      cache_folder() / fmt::format("models--{}--{}", name.parent_path().string(), name.filename().string());
  const std::string revision = at < text.size() ? text.substr(at + 1) : "main";
  std::string commit = revision;
  std::ifstream(model / "refs" / revision) >> commit;
  if (commit.empty() || !is_listed(model / "snapshots" / commit)) {
    fail(Status::kIo, "{}: is no file or folder, and no model in {}; `hf download {}` puts one there", text,
         cache_folder().string(), name.string() + (at < text.size() ? " --revision " + revision : ""));
  }
  return model / "snapshots" / commit;
}

}  // namespace blockscale
