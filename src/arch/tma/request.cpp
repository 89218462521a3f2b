// What can be said of a request before its shapes are looked at.
#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "arch/tma/steps.h"

namespace blockscale::tma {
namespace {

template <class Enum>
void check_member(Enum value, std::span<const std::string_view> names, std::string_view what) {
  const auto index = static_cast<size_t>(value);
  require(index < names.size() && !names[index].empty(), "known values", "{} is {}, which is none of {}", what,
          static_cast<int>(value), fmt::join(names.subspan(names[0].empty() ? 1 : 0), ", "));
}

void require_feature(const Arch& arch, bool has, std::string_view rule, std::string_view feature,
                     std::string_view remedy) {
  if (has) return;
  fail(Status::kUnsupported, "sm_{} ({}) has no {}; {} (TMA rule: {})", arch.sm, arch.devices, feature, remedy, rule);
}

const Arch& arch_of(int sm) {
  const Arch* arch = nearest_arch(std::clamp(sm, 0, 1000));
  require(arch != nullptr, "known values", "there is no architecture {}; blockscale knows sm_{} to sm_{}", sm,
          kArchs.front().sm, kArchs.back().sm);
  return *arch;
}

bool has_cluster(const Request& request) { return request.cluster[0] > 1 || request.cluster[1] > 1; }

Transfer usual_transfer(const Request& request) {
  if (request.operand == Operand::kC) return Transfer::kStore;
  return has_cluster(request) ? Transfer::kMulticast : Transfer::kLoad;
}

Type usual_internal_type(const Request& request) {
  if (is_scale(request.operand)) return Type::kU16;  // So that a tile fits a box's 256 elements.
  return request.tensor.type == Type::kE2m1 ? Type::kU8 : request.tensor.type;
}

void check_features(const Request& request, const Arch& arch) {
  const auto need = [&](bool used, Feature feature, std::string_view name, std::string_view remedy) {
    require_feature(arch, !used || arch.features.contains(feature), "architecture", name, remedy);
  };
  const Transfer transfer = request.transfer;
  need(true, Feature::kBulkCopy, "TMA", "use cp.async");
  need(is_multicast(transfer), Feature::kMulticast, "multicast", "use plain loads and a cluster of 1 x 1");
  need(request.ctas_per_mma == 2, Feature::kTcgen05, "2-CTA MMA", "use one CTA for each MMA");
  need(has_cluster(request), Feature::kMulticast, "use for clusters", "use a cluster of 1 x 1");
  need(transfer == Transfer::kScatter4, Feature::kScatter4, "scatter4", "use ordinary stores");
  need(moves_four_rows(transfer), Feature::kGather4, "gather4", "gather with cp.async");
  require_feature(arch, bits_of(request.internal_type) >= 8 || arch.sm >= 100, "architecture", "4-bit TMA types",
                  "move e2m1 as u8");
}

void check_types(const Request& request) {
  using enum Type;
  const Type type = request.tensor.type;
  const Type internal = request.internal_type;
  require(!is_scale(request.operand) || type == kUe4m3 || type == kUe8m0, "scale type",
          "{} is of type {}, but scales are ue4m3 or ue8m0", name_of(request.operand), name_of(type));
  require(bits_of(internal) >= 8 || bits_of(type) == 4, "internal type", "{} cannot be moved as {}, which is for FP4",
          name_of(type), name_of(internal));
  require(type != kE2m1Padded || internal == type, "internal type", "e2m1_padded moved as {} would not be padded",
          name_of(internal));
  require(internal != kTf32 || type == kF32 || type == kTf32, "internal type",
          "{} cannot be moved as tf32, which rounds", name_of(type));
  const bool has_nan =
      internal == kBf16 || internal == kF16 || internal == kF32 || internal == kTf32 || internal == kF64;
  require(!request.fill_nan || has_nan, "NaN fill", "NaN fill needs a float of 16 bits or more, but the map is of {}",
          name_of(internal));
  require(!is_padded(request) || !is_store(request.transfer), "padded FP4", "e2m1_padded can be loaded, not stored");
}

void check_transfer(const Request& request) {
  const std::string_view transfer = name_of(request.transfer);
  if (is_multicast(request.transfer)) {
    require(request.cluster != std::array<int64_t, 2>{}, "multicast", "{} needs a cluster shape", transfer);
    require(request.operand != Operand::kC, "multicast", "no two CTAs share a tile of C, so it cannot be multicast");
  }
  if (moves_four_rows(request.transfer)) {
    require(!is_scale(request.operand), "four rows",
            "{} cannot move tiled scales, since 16 bytes of them mix four rows; use 4-byte cp.async", transfer);
    require(!request.tensor.column_major, "four rows", "{} needs contiguous rows", transfer);
    require(request.tensor.batches == 0, "four rows", "{} needs a map of rank 2; fold the batches into the rows",
            transfer);
  }
  const int64_t promotion = request.l2_promotion_bytes;
  require(promotion == 0 || promotion == 64 || promotion == 128 || promotion == 256, "L2 promotion",
          "the L2 promotion is {} bytes, but must be 0, 64, 128 or 256", promotion);
}

}  // namespace

const Arch& resolve(Request& request) {
  const Arch& arch = arch_of(request.sm);
  check_member(request.operand, kOperandNames, "the operand");
  check_member(request.transfer, kTransferNames, "the transfer");
  check_member(request.swizzle, kSwizzleNames, "the swizzle");
  check_member(request.tensor.type, kTypeNames, "the type");
  if (request.internal_type == Type::kUnset) request.internal_type = usual_internal_type(request);
  check_member(request.internal_type, kTypeNames, "the internal type");
  if (request.transfer == Transfer::kUsual) request.transfer = usual_transfer(request);
  check_features(request, arch);
  check_types(request);
  check_transfer(request);
  if (request.cluster == std::array<int64_t, 2>{}) request.cluster = {request.ctas_per_mma, 1};
  return arch;
}

}  // namespace blockscale::tma
