// tcgen05 with 128 rows on each of one or two CTAs, from the PTX manual.
//
// A `Memory` is one CTA's. It has shared(address), which gives a byte, and cell(lane, column), which gives a word of
// tensor memory.
#pragma once

#include "models/numbers.h"

namespace blockscale::models {

inline constexpr int kTensorLanes = 128;
inline constexpr int kTensorColumns = 512;

constexpr uint32_t field(uint64_t word, int first, int bits) { return word >> first & ((uint64_t{1} << bits) - 1); }
constexpr int lane_of(uint32_t address) { return static_cast<int>(address >> 16); }
constexpr int column_of(uint32_t address) { return static_cast<int>(address & 0xFFFF); }

struct SharedDescriptor {
  uint64_t bits;

  constexpr bool is_valid() const {
    constexpr uint64_t kFields = 0xE0003FFF3FFF3FFF;
    return (bits & ~kFields) == uint64_t{1} << 46 && field(bits, 61, 1) == 0;
  }
  constexpr uint32_t address(int line, int byte) const {
    const uint32_t rows = 16 * (field(bits, 0, 14) + line / 8 * field(bits, 32, 14));
    if (field(bits, 61, 3) == 0) return rows + line % 8 * 16 + byte / 16 * 16 * field(bits, 16, 14) + byte % 16;
    const uint32_t width = 256 >> field(bits, 62, 2);
    const uint32_t plain = rows + line % 8 * width + byte;
    return plain ^ plain / 128 % (width / 16) * 16;
  }
};

enum class MmaKind : uint8_t { kF16, kMxf8f6f4, kMxf4, kMxf4Nvf4 };

struct TensorMma {
  MmaKind kind;
  uint32_t sums;
  uint64_t a;  // For kF16, an address in tensor memory.
  uint64_t b;
  uint32_t instruction;
  uint32_t a_scales;
  uint32_t b_scales;
  bool adds;
  int ctas = 1;

  constexpr int n() const { return static_cast<int>(8 * field(instruction, 17, 6)); }
  constexpr int k() const { return kind == MmaKind::kF16 ? 16 : kind == MmaKind::kMxf8f6f4 ? 32 : 64; }
  constexpr int block() const { return kind == MmaKind::kMxf4Nvf4 ? 16 : 32; }
  constexpr uint32_t type_field(bool of_b) const { return field(instruction, of_b ? 10 : 7, 3); }
  constexpr bool is_mn_major(bool of_b) const { return field(instruction, of_b ? 16 : 15, 1) != 0; }
  // Each CTA has the next equal share of B's lines, and all their scales.
  constexpr int holder_of(int col) const { return col / (n() / ctas); }
  constexpr int scale_byte(bool of_b) const { return static_cast<int>(field(instruction, of_b ? 4 : 29, 2)); }

  constexpr Code code(bool of_b) const {
    if (kind == MmaKind::kF16) return type_field(of_b) == 0 ? Code::kF16 : Code::kBf16;
    if (kind != MmaKind::kMxf8f6f4 || type_field(of_b) == 5) return Code::kE2m1;
    return type_field(of_b) == 0 ? Code::kE4m3 : Code::kE5m2;
  }

  // Null if there is nothing wrong, or nothing that the model lacks.
  constexpr const char* fault() const {
    const bool plain = kind == MmaKind::kF16;
    if ((instruction & ~(plain ? 0x1F7E1FB0U : 0x78FF9FB0U)) != 0)
      return "the instruction has a reserved or unmodelled bit set";
    if (field(instruction, 24, 5) != ctas * kTensorLanes / 16U) return "M is not 128 for each CTA";
    if (n() == 0 || n() > 256 || n() % (ctas * (plain || is_mn_major(true) ? 16 : 8)) != 0)
      return "there is no MMA of that N";
    if (plain && field(instruction, 4, 2) != 1) return "the sums are not FP32";
    if (kind != MmaKind::kF16 && (field(instruction, 23, 1) == 0) != (kind == MmaKind::kMxf4Nvf4))
      return "the scales' type is not the kind's";
    for (const bool of_b : {false, true}) {
      const uint32_t type = type_field(of_b);
      if (k() == 64 ? type != 1 : type > 1 && (plain || type != 5)) return "the kind has no such type";
      if (is_mn_major(of_b) && (code(of_b) == Code::kE2m1 || field(of_b ? b : a, 61, 3) != 2 || n() / ctas > 128))
        return "only 128 swizzled lines of FP8 are modelled as MN-major";
      if (!plain && scale_byte(of_b) % (k() / block()) != 0) return "the scales' byte is misaligned";
    }
    if (!SharedDescriptor{b}.is_valid() || (!plain && !SharedDescriptor{a}.is_valid()))
      return "a descriptor is invalid";
    if ((sums | a_scales | b_scales | (plain ? a : 0)) >> 16 != 0) return "an address is not of lane 0";
    return nullptr;
  }

  // The MMA's quarter of the lanes reads its own copy of the scales, in `memory`. The codes are in `holder`.
  template <class Memory>
  BLOCKSCALE_MODEL Line line(Memory& memory, Memory& holder, bool of_b, int index, int quarter) const {
    const SharedDescriptor tile{of_b ? b : a};
    const int held = of_b ? index % (n() / ctas) : index;
    const Code type = code(of_b);
    Line values{};
    if (kind == MmaKind::kF16) {
      for (int at = 0; at < k(); ++at) {
        values[at] = value_of(
            type, of_b ? holder.shared(tile.address(held, 2 * at)) | holder.shared(tile.address(held, 2 * at + 1)) << 8
                       : memory.cell(index, column_of(a) + at / 2) >> at % 2 * 16);
      }
      return values;
    }
    const uint32_t scales = memory.cell(32 * quarter + index % 32, column_of(of_b ? b_scales : a_scales) + index / 32);
    for (int at = 0; at < k(); ++at) {
      const bool nibbles = type == Code::kE2m1;
      const int byte = !nibbles ? at : k() == 64 ? at / 2 : at / 16 * 16 + at % 16 / 2;
      const uint32_t address = is_mn_major(of_b) ? tile.address(byte, held) : tile.address(held, byte);
      values[at] =
          value_of(type, holder.shared(address) >> (nibbles ? at % 2 * 4 : 0)) *
          value_of(block() == 16 ? Code::kUe4m3 : Code::kUe8m0, scales >> 8 * (scale_byte(of_b) + at / block()));
    }
    return values;
  }

  template <class Memory>
  BLOCKSCALE_MODEL void add(Memory& memory, int row, int col, const Line& a_line, const Line& b_line) const {
    uint32_t& cell = memory.cell(row, column_of(sums) + col);
    cell = std::bit_cast<uint32_t>(add_product(adds ? std::bit_cast<float>(cell) : 0, a_line, b_line));
  }
};

// One lane's part of tcgen05.cp.32x128b.warpx4.
template <class Memory>
BLOCKSCALE_MODEL void copy_to_lane(Memory& memory, uint32_t to, SharedDescriptor from, int lane) {
  for (int column = 0; column < 4; ++column) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) word |= uint32_t{memory.shared(from.address(lane % 32, 4 * column + i))} << 8 * i;
    memory.cell(lane_of(to) + lane, column_of(to) + column) = word;
  }
}

// Where a thread's register lies from the address of a tcgen05.ld or st: its lane, and its column.
constexpr Place place_in_16x256b(int thread, int index) {
  return {thread / 4 + index / 2 % 2 * 8, index / 4 * 8 + thread % 4 * 2 + index % 2};
}
constexpr Place place_in_32x32b(int thread, int index) { return {thread, index}; }
constexpr Place place_in_16x128b(int thread, int index) {
  return {thread / 4 + index % 2 * 8, index / 2 * 4 + thread % 4};
}

}  // namespace blockscale::models
