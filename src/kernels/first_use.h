// The record of first-use tests. A kernel that has never run on hardware may hang, or ruin a CUDA context. So no plan
// picks it until `blockscale doctor` has seen it give right answers, in a process of its own, on this kind of device
// with this driver and this build.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include "kernels/kernel.h"

namespace blockscale {

// Maps a kernel's name to why it failed, or to an empty string if it passed.
using FirstUseResults = std::map<std::string, std::string, std::less<>>;

enum class FirstUseStatus : uint8_t { kTrusted, kUntested, kFailed };

// Not a portable one on a GPU whose own kernels have been measured, since no plan picks it there.
bool needs_first_use_test(const Kernel& kernel, const Device& device);

// A nominal device trusts every kernel, and so does a caller that sets BLOCKSCALE_UNPROVEN_KERNELS=1.
FirstUseStatus first_use_status(const Kernel& kernel, const Device& device);

// What a record holds for: the device, its driver and this build's kernels.
std::string first_use_identity(const Device& device);

// Empty if the environment names no place for caches.
std::filesystem::path first_use_record_path(const Device& device);

// The file is read once in a process.
FirstUseResults first_use_results(const Device& device);

// The right to add to a device's record, which one process has at a time. Making one waits for it, and reads the file
// again.
class FirstUseRecorder {
 public:
  explicit FirstUseRecorder(const Device& device);
  FirstUseRecorder(const FirstUseRecorder&) = delete;
  FirstUseRecorder& operator=(const FirstUseRecorder&) = delete;
  ~FirstUseRecorder();

  // Why what is added holds for this process alone. Empty if it is written down.
  const std::string& trouble() const { return trouble_; }
  void add(const std::string& kernel, const std::string& failure);

 private:
  const Device& device_;
  int lock_ = -1;
  std::string trouble_;
};

}  // namespace blockscale
