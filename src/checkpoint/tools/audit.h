// Reads every scale and plain value of a checkpoint, looking for what would make it give garbage.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/model/checkpoint.h"
#include "checkpoint/tools/findings.h"

namespace blockscale {

using OnProgress = std::function<void(int64_t done, int64_t total)>;

struct Audit {
  int64_t weights = 0;             // The block-scaled ones that were read to their end.
  std::set<std::string> damaged;   // The names of weights and other tensors with a fault.
  std::vector<std::string> sound;  // The names of the block-scaled weights without one, sorted.

  bool has_damage_under(const std::string& prefix) const {
    const auto next = damaged.lower_bound(prefix);
    return next != damaged.end() && next->starts_with(prefix);
  }
};

Audit audit(const Checkpoint& checkpoint, Findings& findings, const OnProgress& on_progress);

}  // namespace blockscale
