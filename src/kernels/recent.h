#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <utility>

namespace blockscale {

// The last few answers of a search that takes longer than a launch. A model repeats a few shapes in every layer.
template <class Key, class Value>
class Recent {
 public:
  template <class Search>
  Value get(const Key& key, Search search) {
    const auto known = std::ranges::find_if(entries_, [&](const auto& entry) { return entry && entry->first == key; });
    if (known != entries_.end()) return (*known)->second;
    return entries_[next_++ % entries_.size()].emplace(key, search()).second;
  }

 private:
  std::array<std::optional<std::pair<Key, Value>>, 16> entries_;
  size_t next_ = 0;
};

}  // namespace blockscale
