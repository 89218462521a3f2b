// A kernel that has never run on hardware may hang or ruin a CUDA context. So no plan picks it until `blockscale
// doctor` has seen it give right answers, in a process of its own, on this kind of device with this driver and this
// build.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include "kernels/kernel.h"

namespace blockscale {

// By kernel: why it failed, or nothing if it passed.
using Proofs = std::map<std::string, std::string, std::less<>>;

enum class Standing : uint8_t { kTrusted, kUntested, kFailed };

// A nominal device trusts every kernel, and so does a caller that sets BLOCKSCALE_UNPROVEN_KERNELS=1.
Standing standing_of(const Kernel& kernel, const Device& device);

// Empty if the environment names no place for caches.
std::filesystem::path proofs_path(const Device& device);

// The file is read once in a process.
Proofs proofs_of(const Device& device);

// The right to add to a device's record, which one process has at a time. Making one waits for it, and reads the file
// again.
class ProofRecorder {
 public:
  explicit ProofRecorder(const Device& device);
  ProofRecorder(const ProofRecorder&) = delete;
  ProofRecorder& operator=(const ProofRecorder&) = delete;
  ~ProofRecorder();

  // Why what is added holds for this process alone. Empty if it is written down.
  const std::string& trouble() const { return trouble_; }
  void add(const std::string& kernel, const std::string& failure);

 private:
  const Device& device_;
  int lock_ = -1;
  std::string trouble_;
};

}  // namespace blockscale
