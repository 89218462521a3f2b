// ldmatrix, mma.sync and wgmma on 16-bit and 8-bit types, from the PTX manual's fragment maps and descriptor fields.
#include <cstring>
#include <numeric>

#include "emulator/machine.h"
#include "emulator/small_floats.h"

namespace blockscale::emulator {
namespace {

// Rows of A or columns of B. Each is 32 bytes along k, of elements of kBytes.
template <size_t kBytes>
using Rows = std::array<std::array<float, 32 / kBytes>, 16>;

const std::vector<float>& values_of(const SmallFloat& type) {
  static std::map<const SmallFloat*, std::vector<float>> tables;
  std::vector<float>& table = tables[&type];
  while (table.size() < 0x10000) table.push_back(static_cast<float>(type.value(table.size())));
  return table;
}

// Lane 4g + t holds bytes 4t to 4t + 3 of line g. Registers then step through the lines by 8, and the bytes by 16.
template <size_t kBytes = 2>
Rows<kBytes> gather(const Lanes& lanes, const std::vector<int>& slots, const std::vector<float>& values) {
  Rows<kBytes> lines{};
  const size_t line_groups = slots.size() / 2;
  for (size_t index = 0; index < slots.size(); ++index) {
    for (size_t lane = 0; lane < 32; ++lane) {
      auto& line = lines[lane / 4 + index % line_groups * 8];
      for (size_t byte = 0; byte < 4; byte += kBytes) {
        line[(lane % 4 * 4 + index / line_groups * 16 + byte) / kBytes] =
            values[lanes[slots[index]][lane] >> 8 * byte & 0xFFFF];
      }
    }
  }
  return lines;
}

// Eight columns of the product, in four registers from `first` on.
template <class Lines>
void accumulate(Warp& warp, const std::vector<int>& to, const std::vector<int>& from, size_t first, const Lines& a,
                const Lines& b) {
  for (size_t index = 0; index < 4; ++index) {
    for (size_t lane = 0; lane < 32; ++lane) {
      const auto& row = a[lane / 4 + index / 2 * 8];
      const auto& col = b[lane % 4 * 2 + index % 2];
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (size_t k = 0; k < row.size(); ++k) sum += row[k] * col[k];
      sum += std::bit_cast<float>(static_cast<uint32_t>(warp.slots[from[first + index]][lane]));
      warp.slots[to[first + index]][lane] = std::bit_cast<uint32_t>(sum);
    }
  }
}

// Lines of a K-major tile in shared memory.
template <size_t kBytes>
Rows<kBytes> read_tile(const Block& block, uint64_t descriptor, size_t first_line, size_t count,
                       const std::vector<float>& values) {
  constexpr uint64_t kField = 0x3FFF;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  if ((descriptor & ~(kField | kField << 16 | kField << 32)) != kSwizzle128) {
    throw Fault("the descriptor has a reserved bit set, or is not of the 128-byte swizzle");
  }
  Rows<kBytes> lines{};
  for (size_t line = first_line; line < first_line + count; ++line) {
    for (size_t k = 0; k < 32 / kBytes; ++k) {
      const size_t address =
          (descriptor & kField) * 16 + line / 8 * (descriptor >> 32 & kField) * 16 + line % 8 * 128 + kBytes * k;
      const size_t swizzled = address ^ (address >> 7 & 7) << 4;
      if (swizzled + kBytes > block.shared.size()) throw Fault("the tile is outside shared memory");
      uint16_t code = 0;
      std::memcpy(&code, &block.shared[swizzled], kBytes);
      lines[line - first_line][k] = values[code];
    }
  }
  return lines;
}

Action load_matrices(const Instruction& instruction) {
  const bool transposes = instruction.has("trans");
  return [=, slots = instruction.operands[0].slots, place = instruction.operands[1]](Lanes& lanes) {
    if (lanes.mask != kAllLanes) return false;
    std::array<std::array<uint16_t, 8>, 32> rows{};
    for (size_t row = 0; row < 8 * slots.size(); ++row)
      std::memcpy(&rows[row], lanes.locate(Space::kShared, lanes.address(place, static_cast<int>(row)), 16, 16), 16);
    for (size_t word = 0; word < 32 * slots.size(); ++word) {
      const auto element = [&](size_t line, size_t k) -> uint32_t {
        return transposes ? rows[word / 32 * 8 + k][line] : rows[word / 32 * 8 + line][k];
      };
      lanes[slots[word / 32]][word % 32] =
          element(word % 32 / 4, word % 4 * 2) | element(word % 32 / 4, word % 4 * 2 + 1) << 16;
    }
    return true;
  };
}

// The products of 32 pairs of bytes add up exactly in FP32.
Action warp_mma_int8(const Instruction& instruction) {
  std::vector<float> values(0x10000);
  for (size_t bits = 0; bits < values.size(); ++bits) values[bits] = static_cast<int8_t>(bits);
  return [operands = instruction.operands, values](Lanes& lanes) {
    if (lanes.mask != kAllLanes) return false;
    const auto a = gather<1>(lanes, operands[1].slots, values);
    const auto b = gather<1>(lanes, operands[2].slots, values);
    for (size_t index = 0; index < 4 * 32; ++index) {
      const size_t word = index / 32;
      const size_t lane = index % 32;
      const auto& row = a[lane / 4 + word / 2 * 8];
      const float sum = std::inner_product(row.begin(), row.end(), b[lane % 4 * 2 + word % 2].begin(), 0.0F);
      lanes[operands[0].slots[word]][lane] =
          static_cast<uint32_t>(lanes[operands[3].slots[word]][lane] + static_cast<int32_t>(sum));
    }
    return true;
  };
}

Action warp_mma(const Instruction& instruction) {
  if (instruction.has("m16n8k32") && instruction.has("s8")) return warp_mma_int8(instruction);
  if (!instruction.has("m16n8k16")) return {};
  return [operands = instruction.operands, &values = values_of(*SmallFloat::named_in(instruction))](Lanes& lanes) {
    if (lanes.mask != kAllLanes) return false;
    accumulate(lanes.warp, operands[0].slots, operands[3].slots, 0, gather(lanes, operands[1].slots, values),
               gather(lanes, operands[2].slots, values));
    return true;
  };
}

// Each warp makes its own 16 rows, and reads shared memory only when it waits for them.
template <size_t kBytes>
Action warpgroup_product(const Instruction& instruction) {
  const size_t last = instruction.words.size() - 1;  // The types of A and of B end the name.
  return [operands = instruction.operands, &a_values = values_of(*SmallFloat::named_in(instruction, last - 1)),
          &b_values = values_of(*SmallFloat::named_in(instruction, last))](Lanes& lanes) {
    if (lanes.mask != kAllLanes) return false;
    const bool from_registers = operands[1].slots.size() == 4;
    const auto held = from_registers ? gather<kBytes>(lanes, operands[1].slots, a_values) : Rows<kBytes>{};
    lanes.warp.wgmmas.add([&, &warp = lanes.warp, from_registers, held, a_descriptor = lanes[operands[1].slot()][0],
                           b_descriptor = lanes[operands[2].slot()][0], adds = lanes[operands[3].slot()][0] != 0] {
      const auto a = from_registers
                         ? held
                         : read_tile<kBytes>(*warp.block, a_descriptor, size_t{warp.index} % 4 * 16, 16, a_values);
      const std::vector<int>& sums = operands[0].slots;
      for (size_t index = 0; index < sums.size() && !adds; ++index) warp.slots[sums[index]].fill(0);
      for (size_t first = 0; first < sums.size(); first += 4) {
        accumulate(warp, sums, sums, first, a, read_tile<kBytes>(*warp.block, b_descriptor, 2 * first, 8, b_values));
      }
    });
    return true;
  };
}

Action warpgroup_mma(const Instruction& instruction) {
  if (!instruction.has("mma_async")) {
    return [commits = instruction.has("commit_group"), operands = instruction.operands](Lanes& lanes) {
      if (lanes.mask != kAllLanes) return false;
      if (commits) lanes.warp.wgmmas.commit();
      if (!operands.empty()) lanes.warp.wgmmas.wait(lanes[operands[0].slot()][0]);
      return true;
    };
  }
  if (instruction.has("e4m3"))
    return instruction.text.ends_with(", 1, 1") ? warpgroup_product<1>(instruction) : Action{};
  const bool plain = instruction.text.ends_with(", 1, 1, 1, 0") || instruction.text.ends_with(", 1, 1, 1, 0, 0");
  return plain ? warpgroup_product<2>(instruction) : Action{};
}

}  // namespace

Action tensor_core_action(const Instruction& instruction) {
  if (instruction.name() == "ldmatrix") return load_matrices(instruction);
  if (instruction.name() == "mma") return warp_mma(instruction);
  if (instruction.name() == "wgmma") return warpgroup_mma(instruction);
  return {};
}

}  // namespace blockscale::emulator
