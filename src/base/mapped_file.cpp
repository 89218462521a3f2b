#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <mutex>
#include <set>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace blockscale {
namespace {

// Advice is only advice: a refusal changes no result.
void advise(std::span<const uint8_t> part, int advice) {
  if (part.empty()) return;
  const size_t into_page = reinterpret_cast<uintptr_t>(part.data()) % static_cast<size_t>(sysconf(_SC_PAGESIZE));
  madvise(const_cast<uint8_t*>(part.data() - into_page), part.size() + into_page, advice);
}

// A page fault also maps the page's neighbours, and so brings back parts that were released. With small parts that
// adds up to the whole file. So now and then the files that were released from are released whole.
class Sweeper {
 public:
  static Sweeper& instance() {
    static auto* const sweeper = new Sweeper;  // A file may outlive static objects.
    return *sweeper;
  }

  void add(std::span<const uint8_t> file) {
    const std::scoped_lock lock(mutex_);
    sizes_[file.data()] = file.size();
  }
  void remove(std::span<const uint8_t> file) {
    const std::scoped_lock lock(mutex_);
    sizes_.erase(file.data());
    touched_.erase(file.data());
  }

  void note_release(std::span<const uint8_t> part) {
    constexpr size_t kNeighbourBytes = size_t{64} << 10;
    constexpr size_t kMostBytes = size_t{8} << 20;
    const std::scoped_lock lock(mutex_);
    const auto next = sizes_.upper_bound(part.data());
    if (part.empty() || next == sizes_.begin()) return;
    touched_.insert(std::prev(next)->first);
    bytes_ += part.size() + kNeighbourBytes;
    if (bytes_ < kMostBytes) return;
    for (const uint8_t* file : std::exchange(touched_, {})) advise({file, sizes_[file]}, MADV_DONTNEED);
    bytes_ = 0;
  }

 private:
  std::mutex mutex_;
  std::map<const uint8_t*, size_t> sizes_;
  std::set<const uint8_t*> touched_;
  size_t bytes_ = 0;
};

std::string why_not_mapped(int error) {
  rlimit addresses{};
  if (error == ENOMEM && getrlimit(RLIMIT_AS, &addresses) == 0 && addresses.rlim_cur != RLIM_INFINITY) {
    return fmt::format("this process may have only {} bytes of addresses; raise 'ulimit -v'", addresses.rlim_cur);
  }
  return std::generic_category().message(error);
}

std::span<const uint8_t> map(int descriptor, const std::filesystem::path& path) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
    fail(Status::kIo, "{}: is {}, not a regular file", path.string(),
         S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
  }
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};
  const void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (data == MAP_FAILED) {
    const std::string reason = why_not_mapped(errno);
    fail(Status::kIo, "{}: cannot map its {} bytes: {}", path.string(), size, reason);
  }
  return {static_cast<const uint8_t*>(data), size};
}

}  // namespace

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    const std::string reason = std::generic_category().message(errno);
    std::error_code not_a_link;
    const std::filesystem::path target = std::filesystem::read_symlink(path_, not_a_link);
    fail(Status::kIo, "{}: {}{}", path_.string(), reason, not_a_link ? "" : " (it links to " + target.string() + ")");
  }
  try {
    bytes_ = map(descriptor, path_);
  } catch (...) {
    close(descriptor);
    throw;
  }
  close(descriptor);
  advise(bytes_, MADV_RANDOM);
  if (!bytes_.empty()) Sweeper::instance().add(bytes_);
}

MappedFile::~MappedFile() {
  if (bytes_.empty()) return;
  Sweeper::instance().remove(bytes_);
  munmap(const_cast<uint8_t*>(bytes_.data()), bytes_.size());
}

void MappedFile::prefetch(std::span<const uint8_t> part) {
  // Linux cuts each request down to the device's read-ahead size, which is rarely smaller than this.
  constexpr size_t kStepBytes = size_t{128} << 10;
  for (size_t done = 0; done < part.size(); done += kStepBytes) {
    advise(part.subspan(done, std::min(kStepBytes, part.size() - done)), MADV_WILLNEED);
  }
}

void MappedFile::release(std::span<const uint8_t> part) {
  advise(part, MADV_DONTNEED);
  Sweeper::instance().note_release(part);
}

}  // namespace blockscale
