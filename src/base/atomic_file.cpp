#include "base/atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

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

}  // namespace

AtomicFile::AtomicFile(fs::path path) : path_(std::move(path)) {
  std::error_code ignored;
  const fs::file_status existing = fs::status(path_, ignored);
  if (fs::exists(existing) && !fs::is_regular_file(existing)) {
    fail(Status::kIo, "cannot write {}: it is {}", path_.string(),
         fs::is_directory(existing) ? "a folder" : "not a regular file");
  }
  // A file without a name leaves nothing behind even after a kill, but not every file system has them.
  if (fs::exists(kOwnDescriptors, ignored)) {
    descriptor_ = open(folder_of(path_).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  }
  if (descriptor_ < 0) {
    temporary_ = temporary_beside(path_);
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
    temporary_ = temporary_beside(path_);
    const std::string self = fmt::format("{}/{}", kOwnDescriptors, descriptor_);
    check_call(linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) == 0, path_);
  }
  check_call(rename(temporary_.c_str(), path_.c_str()) == 0, path_);
  temporary_.clear();
  sync_folder(folder_of(path_));
}

void write_file(const fs::path& path, std::string_view contents) {
  AtomicFile file(path);
  file.write_at(0, {reinterpret_cast<const uint8_t*>(contents.data()), contents.size()});
  file.commit();
}

// The canonical form has no trailing slash or dot, either of which would put the staging folder inside the target.
AtomicFolder::AtomicFolder(const fs::path& path) : path_(fs::weakly_canonical(fs::absolute(path))) {
  if (!path_.has_filename()) path_ = path_.parent_path();
  if (fs::exists(path_) && !(fs::is_directory(path_) && fs::is_empty(path_))) {
    fail(Status::kIo, "cannot write {}: it exists, and is not an empty folder", path.string());
  }
  staging_ = temporary_beside(path_);
  check_call(mkdir(staging_.c_str(), 0777) == 0, path);
}

AtomicFolder::~AtomicFolder() {
  std::error_code ignored;
  if (!staging_.empty()) fs::remove_all(staging_, ignored);
}

void AtomicFolder::commit() {
  // This replaces an empty folder, and fails on anything else that has appeared meanwhile.
  check_call(rename(staging_.c_str(), path_.c_str()) == 0, path_);
  staging_.clear();
  sync_folder(folder_of(path_));
}

void refuse_same_file(const fs::path& input, const fs::path& output) {
  std::error_code absent;
  if (fs::equivalent(input, output, absent)) {
    fail(Status::kInvalidArgument, "the output {} is the input {}; choose another name", output.string(),
         input.string());
  }
}

}  // namespace blockscale
