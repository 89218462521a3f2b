// Makes a Packing from a layout's rules.
#pragma once

#include <vector>

#include "base/parallel.h"
#include "kernels/cuda/weights/odd_rows.h"
#ifdef __CUDACC__
#include "kernels/cuda/weights/gpu_packer.cuh"
#endif

namespace blockscale::cuda {

template <class Rules>
struct HostPacker {
  static constexpr int64_t kTaskRows = 64;

  template <class Visit>
  static void for_each_row(const GroupShape& shape, int step, Visit visit) {
    parallel_for(ceil_div(shape.rows, kTaskRows), [&](int64_t task, int thread) {
      for (int64_t row = task * kTaskRows; row < std::min((task + 1) * kTaskRows, shape.rows); row += step)
        visit(row, thread);
    });
  }

  static auto decide(const GroupShape& shape, const GroupSource& source) {
    struct alignas(128) Own {
      Surveys surveys;
    };
    const auto raise = [](uint32_t& own, uint32_t other) { own = std::max(own, other); };
    const auto add = [](uint32_t& own, uint32_t other) { own += other; };
    std::vector<Own> threads(thread_count());
    for_each_row(shape, 1, [&](int64_t row, int thread) {
      threads[thread].surveys[row % 2].join(Rules::survey_row(shape, source, row, {}), raise, add);
    });
    Surveys surveys;
    for (const Own& own : threads) {
      for (const int parity : {0, 1}) surveys[parity].join(own.surveys[parity], raise, add);
    }
    return Rules::decide(shape, source, surveys);
  }

  static bool holds_exactly(const GroupShape& shape, const GroupSource& source) {
    return decide(shape, source).has_value();
  }

  static void pack(const GroupShape& shape, const GroupSource& source, std::byte* group) {
    const auto decision = decide(shape, source).value();
    std::memset(group, 0, Rules::group_bytes(shape));
    for_each_row(shape, 2, [&](int64_t row, int) { Rules::pack_pair(shape, source, decision, row / 2, {}, group); });
  }

  static RowTerms restore_row(const GroupShape& shape, const std::byte* group, int64_t row, uint8_t* codes,
                              uint8_t* scales) {
    return Rules::restore_row(shape, group, row, {}, codes, scales);
  }
};

template <class Rules>
constexpr Packing packing_by(std::string_view name) {
  using Host = HostPacker<Rules>;
  Packing packing{name, Rules::group_bytes, Host::holds_exactly, Host::pack, Rules::unpack, Host::restore_row};
#ifdef __CUDACC__
  packing.on_gpu = {holds_on_gpu<Rules>, pack_on_gpu<Rules>, restore_on_gpu<Rules>};
#endif
  return packing;
}

// The twin of a layout that has odd rows, and the layout itself, which names that twin.
template <class Rules>
constexpr Packing packing_with_odd_rows(std::string_view name) {
  Packing packing = packing_by<odd::Rules<Rules>>(name);
  packing.odd_row_offsets = odd::Rules<Rules>::offsets;
  return packing;
}

template <class Rules>
constexpr Packing packing_by(std::string_view name, const Packing& with_odd_rows) {
  Packing packing = packing_by<Rules>(name);
  packing.with_odd_rows = &with_odd_rows;
  return packing;
}

}  // namespace blockscale::cuda
