// A record is text: what it is for, then a line for each kernel. It is only a cache, so one that is damaged or for
// something else counts as absent.
#include "kernels/first_use.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <fstream>
#include <mutex>

#include "arch/cuda.h"
#include "base/atomic_file.h"
#include "base/environment.h"
#include "base/error.h"

namespace blockscale {
namespace {

FirstUseResults read_record(const Device& device) {
  std::ifstream file(first_use_record_path(device));
  std::string line;
  if (!std::getline(file, line) || line != first_use_identity(device)) return {};
  FirstUseResults results;
  for (std::string name, verdict; file >> name >> verdict && std::getline(file, line);) {
    if (verdict == "passed") results[name];
    if (verdict == "failed:" && line.size() > 1) results[name] = line.substr(1);
  }
  return results;
}

struct KnownResults {
  std::mutex mutex;
  std::map<int, FirstUseResults> by_ordinal;
};

KnownResults& known_results() {
  static KnownResults known;
  return known;
}

template <class Use>
auto with_results(const Device& device, Use use) {
  auto& [mutex, known] = known_results();
  const std::scoped_lock lock(mutex);
  auto found = known.find(device.ordinal);
  if (found == known.end()) found = known.emplace(device.ordinal, read_record(device)).first;
  return use(found->second);
}

}  // namespace

std::string first_use_identity(const Device& device) {
  return fmt::format("{}; sm_{}; {} SMs; driver {}; kernels {}", device.name, device.arch->sm, device.cores,
                     cuda::driver_identity(), kernel_fingerprint());
}

bool needs_first_use_test(const Kernel& kernel, const Device& device) {
  return kernel.needs.first_use_test && !(kernel.tier == Tier::kPortable && device.rates.fitted);
}

FirstUseStatus first_use_status(const Kernel& kernel, const Device& device) {
  if (!needs_first_use_test(kernel, device) || device.is_nominal() || is_switched_on("BLOCKSCALE_UNPROVEN_KERNELS"))
    return FirstUseStatus::kTrusted;
  return with_results(device, [&](const FirstUseResults& results) {
    const auto found = results.find(kernel.name);
    if (found == results.end()) return FirstUseStatus::kUntested;
    return found->second.empty() ? FirstUseStatus::kTrusted : FirstUseStatus::kFailed;
  });
}

std::filesystem::path first_use_record_path(const Device& device) {
  using std::filesystem::path;
  path folder = setting("BLOCKSCALE_CACHE_DIR");
  if (folder.empty() && !setting("XDG_CACHE_HOME").empty()) folder = path(setting("XDG_CACHE_HOME")) / "blockscale";
  if (folder.empty() && !setting("HOME").empty()) folder = path(setting("HOME")) / ".cache/blockscale";
  if (folder.empty()) return {};
  return folder /
         fmt::format("sm{}-{:016x}.txt", device.arch->sm, std::hash<std::string>{}(first_use_identity(device)));
}

FirstUseResults first_use_results(const Device& device) {
  return with_results(device, [](const FirstUseResults& results) { return results; });
}

FirstUseRecorder::FirstUseRecorder(const Device& device) : device_(device) {
  const std::filesystem::path path = first_use_record_path(device);
  if (path.empty()) {
    trouble_ = "there is no folder for caches";
    return;
  }
  std::error_code ignored;  // Opening the lock names the cause.
  std::filesystem::create_directories(path.parent_path(), ignored);
  lock_ = open((path.string() + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock_ < 0) {
    trouble_ =
        fmt::format("cannot write in {}: {}", path.parent_path().string(), std::generic_category().message(errno));
    return;
  }
  while (flock(lock_, LOCK_EX) != 0 && errno == EINTR) continue;  // Without locks, the tests are only repeated.
  with_results(device, [&](FirstUseResults& known) { known = read_record(device); });
}

FirstUseRecorder::~FirstUseRecorder() {
  if (lock_ >= 0) close(lock_);
}

void FirstUseRecorder::add(const std::string& kernel, const std::string& failure) {
  with_results(device_, [&](FirstUseResults& known) { known[kernel] = failure; });
  if (!trouble_.empty()) return;
  std::string text = first_use_identity(device_) + "\n";
  for (const auto& [name, why] : first_use_results(device_))
    text += fmt::format("{} {}{}\n", name, why.empty() ? "passed" : "failed: ", why);
  try {
    write_file(first_use_record_path(device_), text);
  } catch (const Error& error) {
    trouble_ = error.what();
  }
}

}  // namespace blockscale
