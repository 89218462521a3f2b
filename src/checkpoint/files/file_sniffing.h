// What people find in place of the file that they meant to download.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "base/mapped_file.h"

namespace blockscale {

inline std::string_view as_text(std::span<const uint8_t> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Fails, saying what the file is, if it is empty or starts as a Git LFS pointer, a web page, an archive or the like.
void refuse_lookalike(const MappedFile& file, std::string_view expected);

}  // namespace blockscale
