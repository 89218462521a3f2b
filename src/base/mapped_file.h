#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

namespace blockscale {

// A whole file, mapped read-only. Nothing is read from the disk until its bytes are touched.
class MappedFile {
 public:
  explicit MappedFile(std::filesystem::path path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  const std::filesystem::path& path() const { return path_; }
  std::span<const uint8_t> bytes() const { return bytes_; }

  // Both take a part of some file's bytes(), and no other memory.
  // Starts reading it. Read-ahead is otherwise off, so that a tensor's neighbours are not read by chance.
  static void prefetch(std::span<const uint8_t> part);
  // Takes it out of the process's resident memory, at times with the rest of its file. It stays readable.
  static void release(std::span<const uint8_t> part);

 private:
  std::filesystem::path path_;
  std::span<const uint8_t> bytes_;
};

}  // namespace blockscale
