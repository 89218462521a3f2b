// Who shares what in a cluster. A pair of CTAs splits the MMA tile first; multicast then splits each one's share.
#include "arch/tma/steps.h"
#include "base/checked.h"

namespace blockscale::tma {
namespace {

constexpr int64_t kMaxCtas = 16;  // The bits of a mask.
constexpr int64_t kMaxPortableCtas = 8;
constexpr int64_t kMaxTile = 1 << 16;

struct Place {
  int half;  // Of a pair.
  int m;
  int n;
};

Place place_of(const Request& request, int rank) {
  const int pair = static_cast<int>(request.ctas_per_mma);
  const int along_m = static_cast<int>(request.cluster[0]);
  return {.half = rank % pair, .m = rank % along_m / pair, .n = rank / along_m};
}

// Whether two CTAs hold the same part of the operand. Both halves of a pair hold all of SFB.
bool share(Operand operand, Place one, Place other) {
  if (operand == Operand::kSfb) return one.n == other.n;
  return one.half == other.half && (operand == Operand::kB ? one.n == other.n : one.m == other.m);
}

void check_shapes(const Request& request) {
  const auto [along_m, along_n] = request.cluster;
  const int64_t pair = request.ctas_per_mma;
  require(pair == 1 || pair == 2, "CTA pairs", "an MMA takes 1 or 2 CTAs, not {}", pair);
  require(along_m >= 1 && along_n >= 1 && along_m <= kMaxCtas / along_n, "cluster size",
          "the cluster is {} x {}, but must hold 1 to {} CTAs", along_m, along_n, kMaxCtas);
  require(along_m % pair == 0, "CTA pairs", "pairs lie along M, but the cluster is {} x {}", along_m, along_n);
  for (const int64_t side : request.tile) check_range(side, 1, kMaxTile, "a side of the MMA tile");
  require(request.tile[0] % pair == 0 && request.tile[1] % pair == 0, "CTA pairs",
          "a pair halves M and N, but the tile is {} x {}", request.tile[0], request.tile[1]);
}

}  // namespace

void divide_among_ctas(Plan& plan) {
  const Request& request = plan.request;
  check_shapes(request);
  const Operand operand = request.operand;
  const auto [tile_m, tile_n, tile_k] = request.tile;
  plan.tile_rows = operand == Operand::kB || operand == Operand::kSfb ? tile_n : tile_m;
  plan.tile_cols = operand == Operand::kC ? tile_n : tile_k;

  const bool multicast = is_multicast(request.transfer);
  const int size = static_cast<int>(request.cluster[0] * request.cluster[1]);
  plan.portable_cluster = size <= kMaxPortableCtas;
  if (multicast) plan.release_count = request.cluster[0] / request.ctas_per_mma + request.cluster[1] - 1;
  for (int rank = 0; rank < size; ++rank) {
    const Place own = place_of(request, rank);
    Cta cta{.rank = rank, .m = own.m, .n = own.n, .barrier_rank = rank - own.half};
    if (operand != Operand::kSfb) cta.first_row = own.half * plan.tile_rows / request.ctas_per_mma;
    plan.slices = 0;
    for (int peer = 0; peer < size; ++peer) {
      const Place other = place_of(request, peer);
      if (multicast ? share(operand, own, other) : peer == rank) {
        cta.multicast_mask |= 1U << peer;
        if (peer == rank) cta.slice = plan.slices;
        ++plan.slices;
      }
      const bool same_m = own.m == other.m;
      const bool same_n = own.n == other.n;
      if (multicast ? same_m || same_n : same_m && same_n) cta.release_mask |= 1U << peer;
    }
    plan.ctas.push_back(cta);
  }
}

}  // namespace blockscale::tma
