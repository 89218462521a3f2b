#include "checkpoint/model/numbered_experts.h"

#include <algorithm>
#include <map>

#include "base/limits.h"
#include "checkpoint/model/module_names.h"

namespace blockscale {

NumberedExperts find_numbered_experts(const Shards& shards, const Config& config, const std::string& prefix) {
  NumberedExperts found;
  std::map<int64_t, std::set<std::string_view>> modules;
  for (const Tensor* tensor : shards.starting_with(prefix + "experts.")) {
    const std::optional<NumberedPart> expert = expert_part(std::string_view(tensor->name).substr(prefix.size()));
    if (!expert || expert->before != "experts") continue;
    if (expert->number >= kMaxExperts) fail_tensor(*tensor, "is past the limit of {} experts", kMaxExperts);
    found.count = std::max(found.count, expert->number + 1);
    modules[expert->number].insert(expert->after.substr(0, expert->after.find('.')));
  }
  if (found.count == 0) return found;

  // LongCat stores parts of further experts, which compute nothing.
  int64_t whole = found.count;
  for (const std::string_view key : kExpertCountKeys) {
    const int64_t* wanted = config.find(key).integer();
    if (wanted == nullptr) continue;
    if (*wanted > found.count) {
      config.refuse(key, missing_experts(prefix, found.count, *wanted));
    }
    whole = std::min(whole, *wanted);
  }

  // What only a few experts have is no sign that the others lack something.
  std::map<std::string_view, size_t> owners;
  for (const auto& [number, names] : modules) {
    for (const std::string_view name : names) ++owners[name];
  }
  for (const auto& [name, count] : owners) {
    if (2 * count > modules.size()) found.modules.insert(name);
  }
  for (int64_t expert = 0; expert < whole; ++expert) {
    if (modules[expert].empty()) {
      fail(Status::kBadFile, "{}: {}", shards.path().string(), missing_experts(prefix, expert, expert + 1));
    }
    for (const std::string_view name : found.modules) {
      if (!modules[expert].contains(name)) shards.at(fmt::format("{}experts.{}.{}.weight", prefix, expert, name));
    }
  }
  return found;
}

std::string missing_experts(const std::string& prefix, int64_t found, int64_t wanted) {
  const std::string which =
      wanted == found + 1 ? fmt::format("expert {} is", found) : fmt::format("experts {} to {} are", found, wanted - 1);
  return fmt::format("{} missing: no tensor starts with '{}experts.{}.'", which, prefix, found);
}

}  // namespace blockscale
