// The TMA planner for C++17 and later. tma.h documents the structs; their `size` fields are filled in here.
#ifndef BLOCKSCALE_TMA_HPP
#define BLOCKSCALE_TMA_HPP

#include <cstdint>
#include <memory>
#include <vector>

#include "blockscale/blockscale.hpp"
#include "blockscale/tma.h"

namespace blockscale {
inline namespace v0 {

class TmaPlan {
 public:
  explicit TmaPlan(blockscale_tma_desc desc) {
    blockscale_tma* plan = nullptr;
    detail::check(blockscale_tma_plan(detail::sized(desc), &plan));
    plan_.reset(plan, blockscale_tma_destroy);
  }

  const blockscale_tma* get() const noexcept { return plan_.get(); }

  blockscale_tma_info info() const {
    blockscale_tma_info result{};
    detail::check(blockscale_tma_get_info(get(), detail::sized(result)));
    return result;
  }

  blockscale_tma_cta cta(int rank) const {
    blockscale_tma_cta result{};
    detail::check(blockscale_tma_get_cta(get(), rank, detail::sized(result)));
    return result;
  }

  // What a CTA issues when its MMA tile is the operand's tile (tile_row, tile_col) of a batch.
  std::vector<blockscale_tma_copy> copies(int rank, int64_t tile_row = 0, int64_t tile_col = 0,
                                          int64_t batch = 0) const {
    std::vector<blockscale_tma_copy> result(static_cast<size_t>(info().copies));
    int32_t index = 0;
    for (blockscale_tma_copy& copy : result) {
      detail::check(blockscale_tma_get_copy(get(), rank, index++, tile_row, tile_col, batch, detail::sized(copy)));
    }
    return result;
  }

  // `map` is a CUtensorMap in host memory.
  void encode(blockscale_device device, const void* address, void* map) const {
    detail::check(blockscale_tma_encode(get(), device, address, map));
  }

 private:
  std::shared_ptr<blockscale_tma> plan_;
};

}  // namespace v0
}  // namespace blockscale

#endif  // BLOCKSCALE_TMA_HPP
