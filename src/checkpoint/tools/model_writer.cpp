#include "checkpoint/tools/model_writer.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <deque>
#include <map>
#include <unordered_set>
#include <utility>

#include "base/text_writer.h"
#include "checkpoint/model/module_rules.h"
#include "checkpoint/model/numbered_experts.h"
#include "checkpoint/model/torchao.h"
#include "checkpoint/tools/other_files.h"
#include "checkpoint/tools/output_check.h"

namespace blockscale {
namespace {

namespace fs = std::filesystem;

// Keeps a header well under the 100 MB that the safetensors library reads.
constexpr size_t kTensorsPerShard = 200'000;

struct Shard {
  std::span<const Piece> pieces;
  size_t tensors = 0;
  int64_t bytes = 0;

  void list(const VisitTensor& visit) const {
    for (const Piece& piece : pieces) piece.list(visit);
  }
};

// Only the names whose hashes repeat are kept.
void refuse_repeated_names(const Checkpoint& source, const Shard& all) {
  constexpr std::hash<std::string> kHash;
  std::vector<size_t> hashes;
  all.list([&](const TensorSpec& tensor) { hashes.push_back(kHash(tensor.name)); });
  std::ranges::sort(hashes);
  if (std::ranges::adjacent_find(hashes) == hashes.end()) return;
  std::unordered_set<std::string> names;
  all.list([&](const TensorSpec& tensor) {
    if (std::ranges::equal_range(hashes, kHash(tensor.name)).size() > 1 && !names.insert(tensor.name).second) {
      fail(Status::kBadFile, "{}: already has a tensor '{}', and the output needs that name",
           source.shards().path().string(), tensor.name);
    }
  });
}

// One shard may be converted to one file, but what looks like a whole model must be one.
void refuse_part_of_model(const Checkpoint& source, bool is_one_file) {
  const Shards& shards = source.shards();
  if (shards.is_gguf()) return;
  const std::string stem = shards.path().stem().string();
  const size_t of = stem.rfind("-of-");
  int shard_count = 1;
  if (!shards.is_folder() && of != std::string::npos) {
    std::from_chars(stem.data() + of + 4, stem.data() + stem.size(), shard_count);
  }
  if (shard_count > 1) {
    if (is_one_file) return;
    fail(Status::kInvalidArgument, "{}: is one shard of {}; name its folder to convert the model",
         shards.path().string(), shard_count);
  }
  const ModuleRules rules(source.config(), {});
  for (const LayerName& layer : source.layers()) {
    if (rules.is_in_language_model(layer.prefix)) find_numbered_experts(shards, source.config(), layer.prefix);
  }
}

std::vector<Shard> cut_into_shards(const NewModel& model, std::optional<int64_t> shard_bytes) {
  std::vector<Shard> shards(1);
  for (const Piece& piece : model.pieces) {
    Shard own;
    piece.list([&](const TensorSpec& tensor) {
      ++own.tensors;
      own.bytes += size_bytes(tensor).value_or(0);
    });
    const Shard& last = shards.back();
    if (shard_bytes && !last.pieces.empty() &&
        (last.bytes + own.bytes > *shard_bytes || last.tensors >= kTensorsPerShard)) {
      shards.emplace_back();
    }
    Shard& shard = shards.back();
    shard = {{&piece - shard.pieces.size(), &piece + 1}, shard.tensors + own.tensors, shard.bytes + own.bytes};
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
      if (value.string() != nullptr && key != kEmbeddedConfigKey && !describes_foreign_layout(key))
        texts[key] = *value.string();
    }
  }
  return Json::Object(texts.begin(), texts.end());
}

void write_shards(std::span<const Shard> shards, std::span<const fs::path> paths, const Json& metadata,
                  const std::function<void(int64_t)>& on_written) {
  // None gets its name until all are written, so a kill leaves no large file behind.
  std::deque<SafetensorsWriter> writers;
  const int64_t most_open_files = std::min<int64_t>(256, sysconf(_SC_OPEN_MAX) / 2);
  for (size_t i = 0; i < shards.size(); ++i) {
    SafetensorsWriter& writer =
        writers.emplace_back(paths[i], [&](const VisitTensor& visit) { shards[i].list(visit); }, metadata);
    size_t first = 0;
    for (const Piece& piece : shards[i].pieces) {
      piece.make([&](size_t tensor, const void* data, int64_t bytes) {
        writer.append(first + tensor, data, bytes);
        on_written(bytes);
      });
      piece.list([&](const TensorSpec& /*tensor*/) { ++first; });
    }
    if (std::ssize(writers) >= most_open_files) {
      writers.front().commit();
      writers.pop_front();
    }
  }
  for (SafetensorsWriter& writer : writers) writer.commit();
}

void write_index(const fs::path& path, std::span<const Shard> shards, std::span<const fs::path> paths,
                 int64_t total_bytes) {
  AtomicFile file(path);
  TextWriter text(file);
  text.add(fmt::format("{{\n  \"metadata\": {{\n    \"total_size\": {}\n  }},\n  \"weight_map\": {{", total_bytes));
  std::string_view separator;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string shard_name = Json(paths[i].filename().string()).dump();
    shards[i].list([&](const TensorSpec& tensor) {
      text.add(fmt::format("{}\n    {}: {}", std::exchange(separator, ","), Json(tensor.name).dump(), shard_name));
    });
  }
  text.add("\n  }\n}\n");
  text.flush();
  file.commit();
}

void carry(const fs::path& from, const fs::path& to, const std::function<void(int64_t)>& on_written) {
  if (fs::is_directory(from)) {
    std::error_code error;
    fs::create_directory(to, error);
    if (error) fail(Status::kIo, "cannot write {}: {}", to.string(), error.message());
    return;
  }
  const MappedFile source(from);
  AtomicFile copy(to);
  for_each_chunk_of(source.bytes(), rows_per_chunk(1), [&](std::span<const uint8_t> chunk) {
    copy.write_at(chunk.data() - source.bytes().data(), chunk);
    on_written(0);  // Progress counts only tensors, but its callback may want to stop the write.
  });
  copy.commit();
  // A private file stays private, and a script stays executable. Not every file system has modes.
  const fs::perms others_write = fs::perms::group_write | fs::perms::others_write;
  std::error_code ignored;
  fs::permissions(to, (fs::status(from).permissions() & fs::perms::all & ~others_write) | fs::perms::owner_write,
                  ignored);
}

}  // namespace

Piece piece_of(TensorSpec tensor, MakePiece make) {
  return {[tensor = std::move(tensor)](const VisitTensor& visit) { visit(tensor); }, std::move(make)};
}

Piece copy_of(const Tensor& tensor) {
  return {[&tensor](const VisitTensor& visit) { visit(tensor); },
          [&tensor](const Append& append) {
            for_each_chunk_of(tensor, rows_per_chunk(1),
                              [&](std::span<const uint8_t> chunk) { append(0, chunk.data(), std::ssize(chunk)); });
          }};
}

WrittenModel write_model(const Checkpoint& source, const NewModel& model, const Destination& destination) {
  refuse_as_output(source.shards(), destination.path);
  const bool is_one_file = extension_of(destination.path) == ".safetensors";
  if (!is_one_file && names_weights(destination.path)) {
    fail(Status::kUnsupported,
         "cannot write {}: the only format written is safetensors; name a .safetensors file or a folder (for a folder "
         "of this name, end it with a slash)",
         destination.path.string());
  }
  refuse_part_of_model(source, is_one_file);
  refuse_repeated_names(source, {model.pieces});
  const std::vector<Shard> shards =
      cut_into_shards(model, is_one_file ? std::nullopt : std::optional(destination.shard_bytes));
  int64_t total_bytes = 0;
  for (const Shard& shard : shards) total_bytes += shard.bytes;
  int64_t done_bytes = 0;
  const auto on_written = [&](int64_t bytes) {
    done_bytes += bytes;
    if (destination.on_progress) destination.on_progress(done_bytes, total_bytes);
  };

  Json metadata = metadata_for(source);
  if (is_one_file) {
    if (source.config().exists() && !model.config.is_null()) metadata.set(kEmbeddedConfigKey, model.config.dump());
    write_shards(shards, {&destination.path, 1}, metadata, on_written);
    return {total_bytes};
  }

  OtherFiles others = list_other_files(source.shards(), destination.path);
  AtomicFolder folder(destination.path);
  const fs::path& staging = folder.staging();
  for (const fs::path& name : others.carried) carry(source.shards().path() / name, staging / name, on_written);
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
  // Without an index, engines load every .safetensors file of the folder.
  const bool has_other_tensors = std::ranges::any_of(others.carried, [](const fs::path& name) {
    return !name.has_parent_path() && name.extension() == ".safetensors";
  });
  if (shards.size() > 1 || has_other_tensors) write_index(staging / kIndexName, shards, paths, total_bytes);
  write_json(kConfigName, model.config);
  write_json(kModelOptConfigName, model.modelopt_config);
  folder.commit(model.config.is_null() ? kSingleShardName : kConfigName);
  return {total_bytes, std::move(others.left_out)};
}

}  // namespace blockscale
