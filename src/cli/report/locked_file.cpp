#include "cli/report/locked_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace blockscale::cli {
namespace {

[[noreturn]] void fail_to_write(const std::filesystem::path& path, int error) {
  fail(Status::kIo, "cannot write {}: {}", path.string(), std::generic_category().message(error));
}

}  // namespace

LockedFile::LockedFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_to_write(path_, errno);
  // On a file system without locks, O_APPEND still keeps the rows apart.
  while (flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) continue;
}

LockedFile::~LockedFile() { close(descriptor_); }

void LockedFile::append(std::string_view text) const {
  const off_t old_end = lseek(descriptor_, 0, SEEK_END);
  while (!text.empty()) {
    const ssize_t written = write(descriptor_, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (const int error = errno; error != EINTR) {
      fail_to_write(path_, ftruncate(descriptor_, old_end) == 0 ? error : errno);
    }
  }
}

}  // namespace blockscale::cli
