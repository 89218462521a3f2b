#include "base/atomic_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include "base/error.h"

namespace blockscale {
namespace {

namespace fs = std::filesystem;

void check_call(bool succeeded, const fs::path& path) {
  if (succeeded) return;
  const std::string reason = std::generic_category().message(errno);
  fail(Status::kIo, "cannot write {}: {}", path.string(), reason);
}

fs::path folder_of(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

fs::path temporary_beside(const fs::path& path) {
  std::random_device random;
  return folder_of(path) / fmt::format(".blockscale-{:08x}{:08x}.partial", random(), random());
}

// Makes a rename last through a power cut, where the file system can.
void sync_folder(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

constexpr const char* kOwnDescriptors = "/proc/self/fd";

int open_folder(const fs::path& folder) {
  return open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

// Whether this is the staging folder of a process that was killed.
bool is_abandoned(const fs::path& path) {
  const std::string name = path.filename().string();
  if (!name.starts_with(".blockscale-") || !name.ends_with(".partial")) return false;
  const int descriptor = open_folder(path);
  if (descriptor < 0) return false;
  const bool is_free = flock(descriptor, LOCK_EX | LOCK_NB) == 0;
  close(descriptor);
  return is_free;
}

[[noreturn]] void refuse_full_folder(const fs::path& path) {
  fail(Status::kIo, "cannot write {}: it exists, and is not an empty folder", path.string());
}

}  // namespace

fs::path destination_of(const fs::path& path) {
  constexpr int kMostLinks = 40;  // As in Linux.
  fs::path result = fs::absolute(path);
  for (int links = 0; links < kMostLinks; ++links) {
    std::error_code error;
    result = fs::weakly_canonical(result, error);
    if (error) fail(Status::kIo, "cannot write {}: {}", path.string(), error.message());
    if (!result.has_filename()) result = result.parent_path();
    if (!fs::is_symlink(result, error)) return result;
    result = result.parent_path() / fs::read_symlink(result);
  }
  fail(Status::kIo, "cannot write {}: it leads through too many symbolic links", path.string());
}

AtomicFile::AtomicFile(fs::path path) : path_(std::move(path)), target_(path_) {
  std::error_code ignored;
  const fs::file_status existing = fs::status(path_, ignored);
  if (fs::exists(existing) && !fs::is_regular_file(existing)) {
    fail(Status::kIo, "cannot write {}: it is {}", path_.string(),
         fs::is_directory(existing) ? "a folder" : "not a regular file");
  }
  if (fs::is_symlink(path_, ignored)) target_ = destination_of(path_);
  // A file without a name leaves nothing behind even after a kill, but not every file system has them.
  if (fs::exists(kOwnDescriptors, ignored)) {
    descriptor_ = open(folder_of(target_).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  }
  if (descriptor_ < 0) {
    temporary_ = temporary_beside(target_);
    descriptor_ = open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    check_call(descriptor_ >= 0, path_);
  }
  if (fs::exists(existing)) fchmod(descriptor_, static_cast<mode_t>(existing.permissions() & fs::perms::all));
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write_at(int64_t offset, std::span<const uint8_t> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    check_call(written > 0, path_);
    bytes = bytes.subspan(written);
    offset += written;
  }
}

void AtomicFile::commit() {
  check_call(fsync(descriptor_) == 0, path_);
  if (temporary_.empty()) {
    temporary_ = temporary_beside(target_);
    const std::string self = fmt::format("{}/{}", kOwnDescriptors, descriptor_);
    check_call(linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) == 0, path_);
  }
  check_call(rename(temporary_.c_str(), target_.c_str()) == 0, path_);
  temporary_.clear();
  sync_folder(folder_of(target_));
}

void write_file(const fs::path& path, std::string_view contents) {
  AtomicFile file(path);
  file.write_at(0, {reinterpret_cast<const uint8_t*>(contents.data()), contents.size()});
  file.commit();
}

AtomicFolder::AtomicFolder(const fs::path& path) : path_(destination_of(path)) {
  const bool exists = fs::exists(path_);
  if (exists) {
    if (!fs::is_directory(path_)) refuse_full_folder(path);
    std::vector<fs::path> abandoned;
    for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
      if (entry.path().filename() == kLostAndFound) continue;
      if (!is_abandoned(entry)) refuse_full_folder(path);
      abandoned.push_back(entry);
    }
    for (const fs::path& folder : abandoned) fs::remove_all(folder);
  }
  staging_ = temporary_beside(exists ? path_ / "" : path_);
  check_call(mkdir(staging_.c_str(), 0777) == 0, path);
  lock_ = open_folder(staging_);
  flock(lock_, LOCK_EX | LOCK_NB);
}

AtomicFolder::~AtomicFolder() {
  std::error_code ignored;
  if (!staging_.empty()) fs::remove_all(staging_, ignored);
  close(lock_);
}

void AtomicFolder::move_entries(std::string_view last) const {
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    if (entry.path() != staging_ && entry.path().filename() != kLostAndFound) refuse_full_folder(path_);
  }
  std::vector<fs::path> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(staging_)) names.push_back(entry.path().filename());
  std::ranges::partition(names, [&](const fs::path& name) { return name != last; });
  for (size_t moved = 0; moved < names.size(); ++moved) {
    std::error_code error;
    fs::rename(staging_ / names[moved], path_ / names[moved], error);
    if (!error) continue;
    std::error_code ignored;
    for (const fs::path& name : std::span(names).first(moved)) fs::remove_all(path_ / name, ignored);
    fail(Status::kIo, "cannot write {}: {}", path_.string(), error.message());
  }
  rmdir(staging_.c_str());
}

void AtomicFolder::commit(std::string_view last) {
  if (staging_.parent_path() == path_) {
    move_entries(last);
  } else {
    // This fails on anything but an empty folder that has appeared meanwhile.
    check_call(rename(staging_.c_str(), path_.c_str()) == 0, path_);
  }
  sync_folder(std::exchange(staging_, {}).parent_path());
}

void refuse_same_file(const fs::path& input, const fs::path& output) {
  std::error_code absent;
  if (fs::equivalent(input, output, absent)) {
    fail(Status::kInvalidArgument, "the output {} is the input {}; choose another name", output.string(),
         input.string());
  }
}

}  // namespace blockscale
