#include "checkpoint/files/shards.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <utility>

#include "checkpoint/files/gguf.h"
#include "checkpoint/files/json_file.h"

namespace blockscale {
namespace {

namespace fs = std::filesystem;

// By its spelling alone: the Hugging Face cache's shards are links that lead out of the folder.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::ranges::find(path, "..") == path.end();
}

// "model-00002-of-00003.safetensors" says which other files there must be.
void check_siblings(const fs::path& shard) {
  const std::string stem = shard.stem().string();
  const size_t of = stem.rfind("-of-");
  if (of == std::string::npos || of == 0) return;
  const size_t dash = stem.rfind('-', of - 1);
  int total = 0;
  const auto [end, error] = std::from_chars(stem.data() + of + 4, stem.data() + stem.size(), total);
  if (dash == std::string::npos || error != std::errc() || end != stem.data() + stem.size()) return;
  const auto sibling = [&](int number) {
    return shard.parent_path() /
           fmt::format("{}-{:0{}}{}.safetensors", stem.substr(0, dash), number, of - dash - 1, stem.substr(of));
  };
  // Some count from 0, and then may stop one short.
  const int last = is_listed(sibling(0)) ? total - 1 : total;
  for (int number = 1; number <= last; ++number) {
    if (!is_listed(sibling(number))) fail(Status::kBadFile, "{}: this shard is missing", sibling(number).string());
  }
}

// The tensors that are not before `name`. A reader asks for one weight's tensors in a row, so the last answer's
// neighbours are tried first.
std::span<const Tensor* const> from(std::span<const Tensor* const> sorted, std::string_view name) {
  constexpr size_t kReach = 8;
  thread_local size_t last = 0;
  std::span<const Tensor* const> range = sorted;
  if (last >= kReach && last + kReach < sorted.size() && sorted[last - kReach]->name < name &&
      name <= sorted[last + kReach]->name) {
    range = sorted.subspan(last - kReach, 2 * kReach);
  }
  last = std::to_address(std::ranges::lower_bound(range, name, std::less{}, &Tensor::name)) - sorted.data();
  return sorted.subspan(last);
}

}  // namespace

bool is_listed(const fs::path& path) {
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

Shards::Shards(fs::path path) : path_(std::move(path)) {
  std::error_code reported_on_opening;
  is_folder_ = fs::is_directory(path_, reported_on_opening);
  if (!is_folder_) {
    if (path_.extension() == ".json") {
      fail(Status::kBadFile, "{}: holds no weights; name its folder, or a .safetensors file", path_.string());
    }
    is_gguf_ = blockscale::is_gguf(path_);
    if (is_gguf_) {
      files_ = open_gguf_parts(path_);
    } else {
      files_.push_back(SafetensorsFile(path_));
    }
  } else if (is_listed(path_ / kSingleShardName)) {
    files_.push_back(SafetensorsFile(path_ / kSingleShardName));
  } else if (is_listed(path_ / kIndexName)) {
    open_indexed(path_ / kIndexName);
  } else {
    open_unindexed();
  }
  sort_tensors();
}

void Shards::open_indexed(const fs::path& index_path) {
  const Json index = read_json_file(index_path);
  const Json::Object* weight_map = index["weight_map"].object();
  if (weight_map == nullptr) fail(Status::kBadFile, "{}: has no object 'weight_map'", index_path.string());

  std::map<fs::path, size_t> opened;
  std::map<std::string_view, size_t> by_spelling;
  for (const auto& [tensor, value] : *weight_map) {
    const std::string* name = value.string();
    if (name == nullptr || (!by_spelling.contains(*name) && !stays_inside(*name))) {
      fail(Status::kBadFile, "{}: puts '{}' in {:.200}, which is not a file inside the folder", index_path.string(),
           tensor, value.dump());
    }
    if (!by_spelling.contains(*name)) {
      const fs::path shard = path_ / fs::path(*name).lexically_normal();
      if (!is_listed(shard)) {
        fail(Status::kBadFile, "{}: this shard is missing; the index puts '{}' in it", shard.string(), tensor);
      }
      if (opened.emplace(shard, files_.size()).second) files_.push_back(SafetensorsFile(shard));
      by_spelling[*name] = opened[shard];
    }
    const TensorFile& file = files_[by_spelling[*name]];
    if (file.find(tensor) == nullptr) {
      fail(Status::kBadFile, "{}: has no tensor '{}', though the index says so", file.path().string(), tensor);
    }
  }
}

void Shards::open_unindexed() {
  std::vector<fs::path> paths;
  bool has_gguf = false;
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    has_gguf |= entry.path().extension() == ".gguf";
    // macOS leaves a "._NAME" beside each file that it copies.
    if (entry.path().extension() == ".safetensors" && !entry.path().filename().string().starts_with('.')) {
      paths.push_back(entry.path());
    }
  }
  if (paths.empty()) {
    fail(Status::kBadFile, "{}: holds no .safetensors file{}", path_.string(),
         has_gguf ? "; name one of its .gguf files" : "");
  }
  std::ranges::sort(paths);
  check_siblings(paths.front());
  for (const fs::path& shard : paths) files_.push_back(SafetensorsFile(shard));
}

void Shards::sort_tensors() {
  for (const TensorFile& file : files_) {
    for (const Tensor& tensor : file.tensors()) tensors_.push_back(&tensor);
  }
  std::ranges::stable_sort(tensors_, {}, &Tensor::name);
  const auto twin = std::ranges::adjacent_find(tensors_, {}, &Tensor::name);
  if (twin != tensors_.end()) fail_tensor(*twin[0], "is also in {}", twin[1]->file->path().string());
}

std::span<const Tensor* const> Shards::starting_with(std::string_view prefix) const {
  const auto has_prefix = [&](const Tensor* tensor) { return tensor->name.starts_with(prefix); };
  const auto rest = from(tensors_, prefix);
  size_t most = 4;
  while (most < rest.size() && has_prefix(rest[most])) most *= 4;
  return {rest.begin(), std::ranges::partition_point(rest.first(std::min(most, rest.size())), has_prefix)};
}

const Tensor* Shards::find(std::string_view name) const {
  const auto rest = from(tensors_, name);
  return !rest.empty() && rest.front()->name == name ? rest.front() : nullptr;
}

const Tensor& Shards::at(std::string_view name) const {
  const Tensor* tensor = find(name);
  if (tensor == nullptr) fail(Status::kBadFile, "{}: the tensor '{}' is missing", path_.string(), name);
  return *tensor;
}

}  // namespace blockscale
