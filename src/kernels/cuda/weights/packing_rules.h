// A GPU layout's rules of packing are written once, and run on the host or on a GPU (packer.h).
//
// Rules is a struct of static functions:
//   group_bytes(shape)
//   survey_row(shape, source, row, share)                   what must be known of the values before any is written
//   decide(shape, source, surveys)                          on the host: how to store them, or nothing if it cannot
//   pack_pair(shape, source, decision, pair, share, group)  writes two rows into a group that starts as zeros
//   restore_row(shape, group, row, share, codes, scales)
//   unpack(shape, group, row, col)                          on the host
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "kernels/packing.h"

namespace blockscale::cuda {

// The pieces of a row that one thread takes. On a GPU a warp shares each row.
struct Share {
  int first = 0;
  int step = 1;
};

// Threads combine their findings by taking maxima, except that rows add their counts.
struct Survey {
  uint32_t unfit = 0;           // It counts rows.
  uint32_t largest = 0;         // Of the scales' bits.
  uint32_t inverted_least = 0;  // 0 while no scale has been noted.
  uint32_t varies_in_row = 0;
  uint32_t varies_in_tile = 0;
  std::array<uint32_t, 3> samples{};  // The largest scales of the first, the middle and the last row.

  constexpr uint32_t least() const { return ~inverted_least; }
  constexpr bool is_empty() const { return inverted_least == 0; }
  constexpr bool spans(uint32_t scale) const { return scale >= least() && scale <= largest; }
  constexpr void note(uint32_t scale) {
    largest = std::max(largest, scale);
    inverted_least = std::max(inverted_least, ~scale);
  }

  // Calls raise(own member, the other's), or for a count add.
  template <class Raise, class Add>
  BLOCKSCALE_HOST_DEVICE void join(const Survey& other, Raise raise, Add add) {
    add(unfit, other.unfit);
    raise(largest, other.largest);
    raise(inverted_least, other.inverted_least);
    raise(varies_in_row, other.varies_in_row);
    raise(varies_in_tile, other.varies_in_tile);
    for (int i = 0; i < 3; ++i) raise(samples[i], other.samples[i]);
  }
};

// Of a group's even rows, and of its odd ones.
using Surveys = std::array<Survey, 2>;

template <class Rules>
using DecisionOf = decltype(Rules::decide({}, {}, {}))::value_type;

// A group is aligned, and so is each value within it.
template <class T>
BLOCKSCALE_HOST_DEVICE T read_at(const std::byte* from) {
  T value;
  memcpy(&value, __builtin_assume_aligned(from, alignof(T)), sizeof value);
  return value;
}

template <class T>
BLOCKSCALE_HOST_DEVICE void write_at(std::byte* to, const T& value) {
  memcpy(__builtin_assume_aligned(to, alignof(T)), &value, sizeof value);
}

BLOCKSCALE_HOST_DEVICE inline void write_biases(const GroupShape& shape, const GroupSource& source, int64_t pair,
                                                std::byte* biases) {
  for (int64_t row = 2 * pair; shape.has_bias && row < std::min(2 * pair + 2, shape.rows); ++row)
    write_at(biases + row * sizeof(float), source.bias(row));
}

BLOCKSCALE_HOST_DEVICE inline float read_bias(const GroupShape& shape, int64_t row, const std::byte* biases) {
  return shape.has_bias ? read_at<float>(biases + row * sizeof(float)) : 0;
}

BLOCKSCALE_HOST_DEVICE inline bool is_zero_block(Format format, const uint8_t* row_codes, int64_t block) {
  const int64_t bytes = code_bytes(format, block_size(format));
  uint8_t any = 0;
  for (int64_t at = 0; at < bytes; ++at) any |= row_codes[block * bytes + at];
  return (any & (is_fp4(format) ? 0x77 : 0x7F)) == 0;
}

// Notes the E8M0 scales of the blocks that are not all zeros.
BLOCKSCALE_HOST_DEVICE inline Survey survey_mx_row(const GroupShape& shape, const GroupSource& source, int64_t row,
                                                   Share share) {
  Survey survey;
  const uint8_t* const scales = source.scales(row);
  for (int64_t block = share.first, blocks = blocks_in(shape.format, shape.k); block < blocks; block += share.step) {
    if (survey.spans(scales[block])) continue;
    if (scales[block] == kE8m0Nan) survey.unfit = 1;
    if (!is_zero_block(shape.format, source.codes(row), block)) survey.note(scales[block]);
  }
  return survey;
}

// Calls copy(first, count) for each run of the `bytes` that falls to this share.
template <class Copy>
BLOCKSCALE_HOST_DEVICE void for_each_run(int64_t bytes, int64_t run_bytes, Share share, Copy copy) {
  for (int64_t first = share.first * run_bytes; first < bytes; first += share.step * run_bytes)
    copy(first, std::min(run_bytes, bytes - first));
}

}  // namespace blockscale::cuda
