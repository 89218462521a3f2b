// Output that appears whole or not at all: it is written beside its destination, then renamed.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

namespace blockscale {

// Until commit(), a file at `path` keeps its contents. A symbolic link is replaced, never written through.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write_at(int64_t offset, std::span<const uint8_t> bytes);
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;  // Empty while the file has no name.
  int descriptor_ = -1;
};

void write_file(const std::filesystem::path& path, std::string_view contents);

// `path` must be absent or an empty folder. Write into staging(), then commit().
class AtomicFolder {
 public:
  explicit AtomicFolder(const std::filesystem::path& path);
  AtomicFolder(const AtomicFolder&) = delete;
  AtomicFolder& operator=(const AtomicFolder&) = delete;
  ~AtomicFolder();

  const std::filesystem::path& staging() const { return staging_; }
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path staging_;  // Empty once committed.
};

// Fails if `output` is `input`, under any name.
void refuse_same_file(const std::filesystem::path& input, const std::filesystem::path& output);

}  // namespace blockscale
