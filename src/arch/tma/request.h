// What the TMA planner is asked. docs/tma.md explains the terms. The values of the enums are the C API's.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace blockscale::tma {

// A is M x K, B is N x K and C is M x N. SFA and SFB are the scales of A and B, in the tiled layout.
enum class Operand : int32_t { kA = 1, kB, kSfa, kSfb, kC };

// kUsual stores C, multicasts the others in a cluster, and loads them without one.
enum class Transfer : int32_t { kUsual, kLoad, kMulticast, kGather4, kMulticastGather4, kStore, kScatter4 };

// kWidest is the widest that divides the tile's contiguous side.
enum class Swizzle : int32_t { kWidest, kNone, k32B, k64B, k128B };

// The first five are DType's. kE2m1Padded spreads 16 values over 16 bytes of shared memory.
enum class Type : int32_t {
  kUnset,
  kBf16,
  kF16,
  kF32,
  kI32,
  kI64,
  kF64,
  kTf32,
  kU8,
  kU16,
  kU32,
  kU64,
  kE4m3,
  kE5m2,
  kE2m1,
  kE2m1Padded,
  kUe4m3,
  kUe8m0,
};

// Indexed by value. An empty name is no member.
inline constexpr auto kOperandNames = std::to_array<std::string_view>({"", "a", "b", "sfa", "sfb", "c"});
inline constexpr auto kTransferNames = std::to_array<std::string_view>(
    {"usual", "load", "multicast", "gather4", "multicast_gather4", "store", "scatter4"});
inline constexpr auto kSwizzleNames = std::to_array<std::string_view>({"widest", "none", "32", "64", "128"});
inline constexpr auto kTypeNames =
    std::to_array<std::string_view>({"", "bf16", "f16", "f32", "i32", "i64", "f64", "tf32", "u8", "u16", "u32", "u64",
                                     "e4m3", "e5m2", "e2m1", "e2m1_padded", "ue4m3", "ue8m0"});

constexpr std::string_view name_of(Operand operand) { return kOperandNames[static_cast<int>(operand)]; }
constexpr std::string_view name_of(Transfer transfer) { return kTransferNames[static_cast<int>(transfer)]; }
constexpr std::string_view name_of(Swizzle swizzle) { return kSwizzleNames[static_cast<int>(swizzle)]; }
constexpr std::string_view name_of(Type type) { return kTypeNames[static_cast<int>(type)]; }

constexpr bool is_scale(Operand operand) { return operand == Operand::kSfa || operand == Operand::kSfb; }
constexpr bool is_store(Transfer transfer) { return transfer == Transfer::kStore || transfer == Transfer::kScatter4; }

constexpr bool is_multicast(Transfer transfer) {
  return transfer == Transfer::kMulticast || transfer == Transfer::kMulticastGather4;
}

constexpr bool moves_four_rows(Transfer transfer) {
  return transfer == Transfer::kGather4 || transfer == Transfer::kMulticastGather4 || transfer == Transfer::kScatter4;
}

// 0 for none.
constexpr int64_t width_bytes(Swizzle swizzle) { return swizzle > Swizzle::kNone ? 8 << static_cast<int>(swizzle) : 0; }

// In global memory.
constexpr int64_t bits_of(Type type) {
  using enum Type;
  if (type == kE2m1 || type == kE2m1Padded) return 4;
  if (type == kBf16 || type == kF16 || type == kU16) return 16;
  if (type == kF32 || type == kTf32 || type == kI32 || type == kU32) return 32;
  return type == kF64 || type == kI64 || type == kU64 ? 64 : 8;
}

struct Tensor {
  Type type = Type::kUnset;
  int64_t rows = 0;
  int64_t cols = 0;                // For scales, the K of the matrix that they scale.
  int64_t batches = 0;             // With 0 the map has no such dimension.
  bool column_major = false;       // MN-major, for A and B.
  int64_t stride_bytes = 0;        // Between rows, columns or rows of scale tiles. 0 means contiguous.
  int64_t batch_stride_bytes = 0;  // 0 means contiguous.
};

struct Mode {
  int64_t extent = 1;
  int64_t stride = 0;  // In elements.
  bool operator==(const Mode&) const = default;
};

// Where one CTA's share of a stage lies in shared memory, before the swizzle, as CuTe would write it: a row number is
// split over `rows`, fastest first, and a column number over `cols`. A column of scales is a block.
struct Layout {
  std::vector<Mode> rows;
  std::vector<Mode> cols;
  bool empty() const { return rows.empty() && cols.empty(); }
};

// The first five members are enough for the usual plan: K-major, swizzled, and multicast in a cluster.
struct Request {
  int sm = 0;
  Operand operand{};
  Tensor tensor;
  std::array<int64_t, 3> tile{};     // M, N and K of the MMA tile, which a pair of CTAs shares.
  std::array<int64_t, 2> cluster{};  // CTAs along M and N. Zeros for no cluster.
  int64_t ctas_per_mma = 1;
  Transfer transfer = Transfer::kUsual;
  Layout layout;  // Empty for the one that the tensor cores read.
  Swizzle swizzle = Swizzle::kWidest;
  Type internal_type = Type::kUnset;  // By default u8 for e2m1, u16 for scales, else the tensor's own.
  int64_t l2_promotion_bytes = 0;
  bool fill_nan = false;
};

}  // namespace blockscale::tma
