#include "checkpoint/model_writer.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <deque>
#include <map>
#include <unordered_set>

#include "checkpoint/torchao.h"

namespace blockscale {
namespace {

namespace fs = std::filesystem;

// Keeps a header well under the 100 MB that the safetensors library reads.
constexpr size_t kTensorsPerShard = 200'000;

constexpr std::array<std::string_view, 10> kWeightExtensions{".safetensors", ".bin",     ".pt",   ".pth", ".ckpt",
                                                             ".gguf",        ".msgpack", ".onnx", ".h5",  ".ot"};

struct Shard {
  std::vector<const Piece*> pieces;
  std::vector<TensorSpec> tensors;
  int64_t bytes = 0;
};

std::string extension_of(const fs::path& path) {
  std::string extension = path.extension().string();
  std::ranges::transform(extension, extension.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return extension;
}

bool names_weights(const fs::path& path) { return std::ranges::count(kWeightExtensions, extension_of(path)) > 0; }

int64_t bytes_of(const Piece& piece) {
  int64_t bytes = 0;
  for (const TensorSpec& tensor : piece.tensors) bytes += size_bytes(tensor).value_or(0);
  return bytes;
}

void refuse_repeated_names(const Checkpoint& source, const NewModel& model) {
  std::unordered_set<std::string_view> names;
  for (const Piece& piece : model.pieces) {
    for (const TensorSpec& tensor : piece.tensors) {
      if (!names.insert(tensor.name).second) {
        fail(Status::kBadFile, "{}: already has a tensor '{}', and the output needs that name",
             source.shards().path().string(), tensor.name);
      }
    }
  }
}

std::vector<Shard> cut_into_shards(const NewModel& model, std::optional<int64_t> shard_bytes) {
  std::vector<Shard> shards(1);
  for (const Piece& piece : model.pieces) {
    const Shard& last = shards.back();
    if (shard_bytes && !last.pieces.empty() &&
        (last.bytes + bytes_of(piece) > *shard_bytes || last.tensors.size() >= kTensorsPerShard)) {
      shards.emplace_back();
    }
    Shard& shard = shards.back();
    shard.pieces.push_back(&piece);
    shard.tensors.insert(shard.tensors.end(), piece.tensors.begin(), piece.tensors.end());
    shard.bytes += bytes_of(piece);
  }
  return shards;
}

// transformers refuses a file whose metadata has no "format".
Json metadata_for(const Checkpoint& source) {
  std::map<std::string_view, std::string_view> texts{{"format", "pt"}};
  for (const TensorFile& file : source.shards().files()) {
    // torchao's would describe tensors that are no longer there.
    if (file.metadata().is_null() || file.metadata_text(torchao::kListKey) != nullptr) continue;
    for (const auto& [key, value] : *file.metadata().object()) {
      if (value.string() != nullptr && key != kEmbeddedConfigKey) texts[key] = *value.string();
    }
  }
  return Json::Object(texts.begin(), texts.end());
}

void write_shards(std::span<const Shard> shards, std::span<const fs::path> paths, const Json& metadata,
                  const std::function<void(int64_t)>& on_written) {
  // None gets its name until all are written, so a kill leaves no large file behind.
  std::deque<SafetensorsWriter> writers;
  for (size_t i = 0; i < shards.size(); ++i) {
    SafetensorsWriter& writer = writers.emplace_back(paths[i], shards[i].tensors, metadata);
    size_t first = 0;
    for (const Piece* piece : shards[i].pieces) {
      piece->make([&](size_t tensor, const void* data, int64_t bytes) {
        writer.append(first + tensor, data, bytes);
        on_written(bytes);
      });
      first += piece->tensors.size();
    }
    constexpr size_t kMostOpenFiles = 256;
    if (writers.size() == kMostOpenFiles) {
      writers.front().commit();
      writers.pop_front();
    }
  }
  for (SafetensorsWriter& writer : writers) writer.commit();
}

Json index_of(std::span<const Shard> shards, std::span<const fs::path> paths, int64_t total_bytes) {
  Json::Object weight_map;
  for (size_t i = 0; i < shards.size(); ++i) {
    for (const TensorSpec& tensor : shards[i].tensors)
      weight_map.emplace_back(tensor.name, paths[i].filename().string());
  }
  return Json::Object{{"metadata", Json::Object{{"total_size", total_bytes}}}, {"weight_map", std::move(weight_map)}};
}

void copy_in_chunks(const fs::path& from, const fs::path& to) {
  const MappedFile source(from);
  AtomicFile copy(to);
  for_each_chunk_of(source.bytes(), rows_per_chunk(1), [&](std::span<const uint8_t> chunk) {
    copy.write_at(chunk.data() - source.bytes().data(), chunk);
  });
  copy.commit();
}

void copy_other_files(const fs::path& from, const fs::path& to) {
  for (const fs::directory_entry& entry : fs::directory_iterator(from)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with('.') || name.ends_with(".index.json") || name == kConfigName || name == kModelOptConfigName ||
        names_weights(entry.path()) || entry.is_directory()) {
      continue;
    }
    copy_in_chunks(entry.path(), to / name);
  }
}

}  // namespace

Piece copy_of(const Tensor& tensor) {
  return {{static_cast<const TensorSpec&>(tensor)}, [&tensor](const Append& append) {
            for_each_chunk_of(tensor, rows_per_chunk(1),
                              [&](std::span<const uint8_t> chunk) { append(0, chunk.data(), std::ssize(chunk)); });
          }};
}

int64_t write_model(const Checkpoint& source, const NewModel& model, const Destination& destination) {
  source.refuse_as_output(destination.path);
  const bool is_one_file = extension_of(destination.path) == ".safetensors";
  if (!is_one_file && names_weights(destination.path)) {
    fail(Status::kUnsupported,
         "cannot write {}: the only format written is safetensors; name a .safetensors file or a folder (for a folder "
         "of this name, end it with a slash)",
         destination.path.string());
  }
  refuse_repeated_names(source, model);
  int64_t total_bytes = 0;
  for (const Piece& piece : model.pieces) total_bytes += bytes_of(piece);
  int64_t done_bytes = 0;
  const auto on_written = [&](int64_t bytes) {
    done_bytes += bytes;
    if (destination.on_progress) destination.on_progress(done_bytes, total_bytes);
  };

  Json metadata = metadata_for(source);
  if (is_one_file) {
    if (source.config().exists() && !model.config.is_null()) metadata.set(kEmbeddedConfigKey, model.config.dump());
    write_shards(cut_into_shards(model, std::nullopt), {&destination.path, 1}, metadata, on_written);
    return total_bytes;
  }

  AtomicFolder folder(destination.path);
  const fs::path& staging = folder.staging();
  if (source.shards().is_folder()) copy_other_files(source.shards().path(), staging);
  const std::vector<Shard> shards = cut_into_shards(model, destination.shard_bytes);
  std::vector<fs::path> paths;
  for (size_t i = 0; i < shards.size(); ++i) {
    paths.push_back(staging / (shards.size() == 1
                                   ? std::string(kSingleShardName)
                                   : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size())));
  }
  write_shards(shards, paths, metadata, on_written);
  const auto write_json = [&](std::string_view name, const Json& document) {
    if (!document.is_null()) write_file(staging / name, document.dump(Json::Style::kConfig));
  };
  if (shards.size() > 1) write_json(kIndexName, index_of(shards, paths, total_bytes));
  write_json(kConfigName, model.config);
  write_json(kModelOptConfigName, model.modelopt_config);
  folder.commit();
  return total_bytes;
}

}  // namespace blockscale
