#include "checkpoint/tools/other_files.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <set>

#include "checkpoint/model/dialects.h"

namespace blockscale {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 10> kWeightExtensions{".safetensors", ".bin",     ".pt",   ".pth", ".ckpt",
                                                             ".gguf",        ".msgpack", ".onnx", ".h5",  ".ot"};

// How frameworks name a whole model's weights. Any other file of weights is an addition, such as an adapter or a head.
constexpr std::array<std::string_view, 6> kModelStems{"model",      "pytorch_model", "tf_model",
                                                      "flax_model", "rust_model",    "consolidated"};
// Beside a number and an extension, only these may follow the stem: "model-mtp.safetensors" is an addition.
constexpr std::array<std::string_view, 6> kShardWords{"of", "index", "json", "fp16", "bf16", "fp32"};

bool is_copy_of_model(std::string name) {
  std::ranges::replace(name, '-', '.');
  fs::path rest = name;
  bool has_weights = false;
  for (; rest.has_extension(); rest = rest.stem()) {
    const std::string word = extension_of(rest).substr(1);
    const bool is_number = word.find_first_not_of("0123456789") == std::string::npos;
    if (!names_weights(rest) && !is_number && std::ranges::count(kShardWords, word) == 0) return false;
    has_weights |= names_weights(rest);
  }
  return has_weights && std::ranges::count(kModelStems, rest.string()) > 0;
}

class Lister {
 public:
  Lister(const Shards& source, const fs::path& output) : root_(source.path()), output_(output) {
    for (const std::string_view name : {kConfigName, kModelOptConfigName, kIndexName}) replaced_.emplace(name);
    for (const TensorFile& file : source.files()) replaced_.insert(file.path().lexically_relative(root_));
    for (fs::path above = fs::canonical(root_); above.has_relative_path();) {
      above = above.parent_path();
      ancestors_.push_back(above);
    }
  }

  OtherFiles list() && {
    add_folder({});
    std::ranges::sort(files_.carried);
    std::ranges::sort(files_.left_out);
    return std::move(files_);
  }

 private:
  void add_folder(const fs::path& folder) {
    ancestors_.push_back(root_ / folder);
    for (const fs::directory_entry& entry : fs::directory_iterator(root_ / folder)) {
      const std::string name = entry.path().filename().string();
      const fs::path path = folder / name;
      std::error_code absent;
      if (name.starts_with('.') || name == kLostAndFound || replaced_.contains(path) ||
          fs::equivalent(entry, output_, absent))
        continue;
      if (entry.is_directory()) {
        // A link to a folder that holds it would copy the model again, and all that lies beside the model.
        if (std::ranges::any_of(ancestors_, [&](const fs::path& above) { return fs::equivalent(entry, above); }))
          continue;
        files_.carried.push_back(path);
        add_folder(path);
      } else if (folder.empty() && is_copy_of_model(name)) {
        files_.left_out.push_back(name);
      } else {
        files_.carried.push_back(path);
      }
    }
    ancestors_.pop_back();
  }

  const fs::path& root_;
  const fs::path& output_;
  std::set<fs::path> replaced_;
  std::vector<fs::path> ancestors_;
  OtherFiles files_;
};

}  // namespace

OtherFiles list_other_files(const Shards& source, const fs::path& output) {
  return source.is_folder() ? Lister(source, output).list() : OtherFiles{};
}

std::string extension_of(const fs::path& path) {
  std::string extension = path.extension().string();
  std::ranges::transform(extension, extension.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return extension;
}

bool names_weights(const fs::path& path) { return std::ranges::count(kWeightExtensions, extension_of(path)) > 0; }

}  // namespace blockscale
