// Output that appears whole or not at all: it is written beside its destination, then renamed.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

namespace blockscale {

// Until commit(), a file at `path` keeps its contents. A symbolic link stays, and its target is replaced.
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
  std::filesystem::path target_;     // Where any link leads.
  std::filesystem::path temporary_;  // Empty while the file has no name.
  int descriptor_ = -1;
};

void write_file(const std::filesystem::path& path, std::string_view contents);

// A new file system has this folder, and is still empty.
inline constexpr std::string_view kLostAndFound = "lost+found";

// `path` must be absent or an empty folder, or a link to either. Write into staging(), then commit().
//
// A folder that exists is filled and not replaced, since it may be a mount point or have an owner and a mode of its
// own.
class AtomicFolder {
 public:
  explicit AtomicFolder(const std::filesystem::path& path);
  AtomicFolder(const AtomicFolder&) = delete;
  AtomicFolder& operator=(const AtomicFolder&) = delete;
  ~AtomicFolder();

  const std::filesystem::path& staging() const { return staging_; }
  // A folder that exists gets its entries one at a time. `last` names the one without which readers take no notice.
  void commit(std::string_view last = {});

 private:
  void move_entries(std::string_view last) const;

  std::filesystem::path path_;
  std::filesystem::path staging_;  // Empty once committed.
  int lock_ = -1;                  // It tells other processes that the staging folder is not abandoned.
};

// The absolute path at which a write to `path` arrives, even through a link whose target does not exist yet.
std::filesystem::path destination_of(const std::filesystem::path& path);

// Fails if `output` is `input`, under any name.
void refuse_same_file(const std::filesystem::path& input, const std::filesystem::path& output);

}  // namespace blockscale
