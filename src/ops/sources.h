// Weights are packed where they lie: by the GPU if any of them is in its memory, and else by the host.
#pragma once

#include <span>
#include <vector>

#include "arch/buffer.h"
#include "ops/group.h"

namespace blockscale {

// The groups of one plan, ready to be packed. They must outlive this.
class Sources {
 public:
  Sources(std::span<const Group> groups, const Device& device);

  bool fit(const Packing& packing) const;
  // Lays the groups end to end in the device's memory.
  void pack(const Packing& packing, std::byte* out);

 private:
  void make_jobs();

  std::span<const Group> groups_;
  const Device& device_;
  std::vector<PackJob> jobs_;  // Empty if the host packs.
  Buffer uploaded_;            // Whatever the jobs need that was in host memory, such as the biases.
};

}  // namespace blockscale
