// The descriptors that tcgen05 takes. Every MMA has 128 rows on each of its CTAs.
#pragma once

#include <cstdint>

#include "formats/dtype.h"
#include "formats/format.h"

namespace blockscale::sm100 {

constexpr uint64_t shared_descriptor(uint32_t address, uint64_t leading_bytes, uint64_t eight_lines_bytes,
                                     uint64_t swizzle) {
  constexpr uint64_t kVersion = uint64_t{1} << 46;
  return (address & 0x3FFFF) / 16 | leading_bytes / 16 << 16 | eight_lines_bytes / 16 << 32 | kVersion | swizzle << 61;
}

// Lines of 64 or 128 bytes, swizzled at that width.
constexpr uint64_t lines_descriptor(uint32_t address, int line_bytes) {
  return shared_descriptor(address, 16, uint64_t{8} * line_bytes, line_bytes == 128 ? 2 : 4);
}

// The transpose of 128 lines of FP8, which the manual calls MN-major: 128 swizzled bytes for each k.
constexpr uint64_t columns_descriptor(uint32_t address) { return shared_descriptor(address, 0, 1024, 2); }
inline constexpr uint32_t kColumnsStepBytes = 32 * 128;

// A tile of scales is 32 lines of 16 bytes.
constexpr uint64_t scales_descriptor(uint32_t address) { return shared_descriptor(address, 0, 128, 0); }

// The same layout, `count` strides further on. No address carries out of its field, so a 32-bit add does it.
constexpr uint64_t moved(uint64_t descriptor, uint32_t stride_bytes, uint32_t count) {
  return descriptor >> 32 << 32 | (static_cast<uint32_t>(descriptor) + stride_bytes / 16 * count);
}

struct MmaShape {
  uint32_t lines;  // B has this many in all its CTAs.
  uint32_t ctas = 1;
  bool a_columnwise = false;
  bool b_columnwise = false;

  constexpr uint32_t bits() const {
    return uint32_t{a_columnwise} << 15 | uint32_t{b_columnwise} << 16 | lines / 8 << 17 | ctas * 128 / 16 << 24;
  }
};

constexpr uint32_t plain_instruction(DType type, MmaShape shape) {
  constexpr uint32_t kF32Sums = 1 << 4;
  const uint32_t code = type == DType::kBf16 ? 1 : 0;
  return kF32Sums | code << 7 | code << 10 | shape.bits();
}

// `scale_byte` is where the MMA's scales start in each word.
constexpr uint32_t scaled_instruction(Format a, Format b, MmaShape shape, uint32_t scale_byte) {
  const auto code = [&](Format format) -> uint32_t {
    if (is_fp4(format)) return is_fp4(a) && is_fp4(b) ? 1 : 5;
    return format == Format::kMxfp8E4m3 ? 0 : 1;
  };
  const uint32_t powers_of_two = a == Format::kNvfp4 ? 0 : 1;
  return scale_byte << 4 | code(a) << 7 | code(b) << 10 | shape.bits() | powers_of_two << 23 | scale_byte << 29;
}

// In tensor memory.
constexpr uint32_t tensor_address(uint32_t lane, uint32_t column) { return lane << 16 | column; }

}  // namespace blockscale::sm100
