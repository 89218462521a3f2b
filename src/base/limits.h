// The documented limits. Past one, the answer is a quick refusal that names it.
#pragma once

#include <cstdint>

namespace blockscale {

inline constexpr int64_t kMaxExperts = 8192;
inline constexpr int64_t kMaxTopK = 64;
inline constexpr int64_t kMaxSharedExperts = 32;  // Keeps tokens x (top-k + shared) within 31 bits.
inline constexpr int64_t kMaxTokens = int64_t{1} << 24;
inline constexpr int64_t kMaxDimension = int64_t{1} << 20;  // N and K
inline constexpr int64_t kMaxHeaderBytes = int64_t{256} << 20;
inline constexpr int64_t kMaxJsonBytes = int64_t{512} << 20;
inline constexpr int64_t kMaxJsonDepth = 128;

}  // namespace blockscale
